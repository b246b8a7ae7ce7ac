//! The host's side of `common/ampere/feed.cuh` and `swizzle.cuh`.

use crate::cuda::families::common::flat::{Gather, View};
use crate::cuda::families::common::target::{Target, UNIT_BYTES};
use crate::cuda::program::LaunchBuilder;

const SECTOR_BYTES: usize = 32;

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
    units: usize,
    /// The bytes of sectors that it touches, for each that it needs.
    spread: f64,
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
        // Lanes along a line of pixels may leave gaps, and the line's ends cut sectors.
        let lane_bytes = view.lane_bytes().min(SECTOR_BYTES).max(view.access_bytes());
        let ends = (SECTOR_BYTES * view.vector) as f64 / pixels as f64;
        let spread = match feeding {
            Feeding::Gathered if !view.lines_adjoin() => {
                (lane_bytes as f64 + ends) / view.access_bytes() as f64
            }
            _ => 1.0,
        };
        Self { feeding, gather, units: groups * pixels, spread, pitch, bytes, threads }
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

    /// Roughly the cycles for which a gather stalls its block: its loads queue, and then its stores.
    pub fn stall_cycles(&self, target: Target) -> f64 {
        let costs = &target.costs.ampere;
        let queueing = costs.queueing * target.l2_cycles(self.drawn_bytes(target));
        if self.is_gathered() { queueing + costs.stash } else { 0.0 }
    }

    /// Roughly what it draws from L2.
    pub fn drawn_bytes(&self, target: Target) -> f64 {
        (self.units * UNIT_BYTES) as f64 * (1.0 + target.costs.ampere.gaps * (self.spread - 1.0))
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
