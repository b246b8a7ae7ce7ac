//! The inner loops. Each is written once over [`Simd`](super::simd::Simd).

mod activation;
mod copy;
mod depthwise;
mod dot;
mod functions;
mod lanewise;
mod math;
mod reduce;
mod sliding;
mod table;
mod terms;
mod tile;

pub use copy::{Dim, Elements};
pub use depthwise::DepthwiseSums;
pub use dot::{MAX_STREAMED_ROWS, MaskedDots, STREAMED_COLUMNS, StreamedDots};
pub use functions::ChannelTotals;
pub use lanewise::{LanewiseMap, Plane};
pub use math::Float;
pub use reduce::StridedDot;
pub use sliding::{STRIP_PIXELS, SlidingSums, Strips};
pub use table::Kernels;
pub use tile::{RegisterTiles, Row, TermOffsets, TileProduct};
