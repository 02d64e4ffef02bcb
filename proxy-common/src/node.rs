pub const MESH_PORTS: usize = 4;
