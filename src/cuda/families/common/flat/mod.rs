//! The tensor-core convolutions see every geometry as a stride-1 convolution over a line of pixels.
//!
//! `common/flat/view.cuh` describes that form. A [`Folding`] is one way to reach it.

mod axis;
mod filter_sums;
mod filter_tiles;
mod foldings;
mod form;
mod gather;
mod jobs;
mod pack;
mod pack_weights;
mod scatter;
mod view;

pub use self::filter_sums::FilterSums;
pub use self::filter_tiles::{FilterTile, FilterTiles};
pub use self::form::{Flat, Folding, applies, is_large};
pub use self::gather::{Gather, SHARED_BYTES_WITH_GATHERS};
pub use self::jobs::{JobTile, Jobs, Sharing};
pub use self::scatter::Scatter;
pub use self::view::View;
