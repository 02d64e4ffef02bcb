//! Weights.

/// A backend's share of new connections, relative to the others of its set.
#[repr(C)]
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, bytemuck::Pod, bytemuck::Zeroable,
)]
pub struct Weight {
    /// Users give whole numbers, which slow start divides.
    pub tenths: u32,
}

impl Weight {
    pub const MAX: u8 = 100;

    pub fn new(number: u8) -> Option<Self> {
        (number <= Self::MAX).then_some(Self { tenths: u32::from(number) * 10 })
    }

    /// Whether the backend is to get new connections only if no other can.
    pub fn drains(self) -> bool {
        self.tenths == 0
    }
}

impl Default for Weight {
    fn default() -> Self {
        Self { tenths: 10 }
    }
}
