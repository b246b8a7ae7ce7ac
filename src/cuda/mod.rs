//! The CUDA back end: a family turns a problem into a program, which is compiled and launched.

pub mod families;
pub mod program;
pub mod sources;
