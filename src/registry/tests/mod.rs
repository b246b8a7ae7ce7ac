//! The registry, the tuner and their files, on a stand-in device.

mod choosing;
mod files;
mod problems;
mod properties;
mod stand_in;
