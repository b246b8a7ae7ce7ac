//! The host's side of `common/fusion/`.

mod channel_sums;
mod epilogue;
mod steps;

pub use self::channel_sums::ChannelSums;
pub use self::epilogue::{Epilogue, Partials};
pub use self::steps::{Demands, Returned, StepsCode};
