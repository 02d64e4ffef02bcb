//! What can be told from the compiled programs without a kernel.

mod layouts;
mod stack;
