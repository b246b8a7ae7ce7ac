//! The host's side of `common/ampere/feed.cuh` and `swizzle.cuh`.

use crate::cuda::families::common::flat::{Gather, View};
use crate::cuda::families::common::target::{Target, UNIT_BYTES};
use crate::cuda::program::LaunchBuilder;

/// `Swizzled::BYTES`.
pub fn swizzled_bytes(units: usize, lines: usize) -> usize {
    let line_units = units.next_power_of_two().clamp(2, 8);
    units.next_multiple_of(line_units) * lines.next_multiple_of(8) * UNIT_BYTES
}

/// See `Feeding` in `common/types.cuh`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Feeding {
    Gathered,
    Copied,
    Packed,
}

impl Feeding {
    /// A copy cannot round to TF32.
    pub fn of(view: &View, packs: bool) -> Self {
        match () {
            _ if packs => Self::Packed,
            _ if (view.bytes, view.adjacent) == (2, 8) => Self::Copied,
            _ => Self::Gathered,
        }
    }
}

/// One factor's part of a stage.
#[derive(Debug, Clone, Copy)]
pub struct Feed {
    pub feeding: Feeding,
    pub gather: Gather,
    pub units: usize,
    pitch: usize,
    pub bytes: usize,
    threads: usize,
}

impl Feed {
    /// For `groups` units of `pixels` pixels. If it `transposes`, units lie along the pixels.
    pub fn new(
        view: &View,
        packs: bool,
        [groups, pixels]: [usize; 2],
        transposes: bool,
        threads: usize,
    ) -> Self {
        let (feeding, gather) =
            (Feeding::of(view, packs), Gather::new(view, groups, pixels, threads));
        let (planes, length) = if transposes { (pixels / 4, 4 * groups) } else { (groups, pixels) };
        let pitch = match feeding {
            Feeding::Gathered if transposes => length + 1,
            Feeding::Gathered => gather.pitch(),
            _ => length.next_multiple_of(8),
        };
        let bytes = match feeding {
            Feeding::Copied => swizzled_bytes(groups, pixels),
            _ => (planes * pitch).next_multiple_of(8) * UNIT_BYTES,
        };
        Self { feeding, gather, units: groups * pixels, pitch, bytes, threads }
    }

    pub fn is_gathered(&self) -> bool {
        self.feeding == Feeding::Gathered
    }

    /// Those that a thread holds through the mainloop.
    pub fn registers(&self) -> usize {
        let places = 3 * self.gather.passes().min(4);
        match self.feeding {
            Feeding::Gathered => self.gather.registers() + places,
            Feeding::Copied => places,
            Feeding::Packed => 4,
        }
    }

    /// Roughly the cycles that each warp takes to issue its part.
    pub fn issue_cycles(&self, target: Target) -> f64 {
        let (costs, copies) = (&target.costs.ampere, self.units.div_ceil(self.threads) as f64);
        match self.feeding {
            Feeding::Gathered => costs.gather_issue * self.gather.issue_cycles(target),
            Feeding::Copied => costs.copy * copies + costs.placing * self.gather.passes() as f64,
            Feeding::Packed => costs.copy * copies,
        }
    }

    /// Roughly how many cycles it takes from L1 and shared memory.
    pub fn wavefronts(&self, target: Target) -> f64 {
        match self.feeding {
            Feeding::Packed => self.units as f64 / 8.0,
            _ => target.costs.ampere.wavefront * self.gather.wavefronts(target),
        }
    }

    /// Adds `{role}_FEEDING` and `{role}_PITCH`.
    pub fn describe(&self, launch: &mut LaunchBuilder, role: &str) {
        let feeding = format!("Feeding::{}", format!("{:?}", self.feeding).to_lowercase());
        launch
            .constant(&format!("{role}_FEEDING"), feeding)
            .constant(&format!("{role}_PITCH"), self.pitch);
    }
}
