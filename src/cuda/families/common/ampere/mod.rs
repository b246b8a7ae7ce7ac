//! The host's side of `common/ampere/`, for the families that run on `cp.async` and `mma.sync`.

mod feed;
mod model;
mod occupancy;

pub use self::feed::{Feed, Feeding, swizzled_bytes};
pub use self::model::{BlockWork, StepWork};
pub use self::occupancy::{Occupancy, WarpTile, check};
