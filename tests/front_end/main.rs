//! The crate as a `tch` program uses it, on the CPU and on a GPU if there is one.

mod layers;
mod linking;
mod operators;
mod reference;
mod torchscript;
