//! The integration tests, in one binary to save link time. They need root.

mod isolation;
