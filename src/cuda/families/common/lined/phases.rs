//! The host's side of `common/lined/phases.cuh`: the taps that reach each phase of a data gradient.

use super::windows::Sweep;
use crate::cuda::program::{LaunchBuilder, WindowAxis};
use crate::problem::{Axis, ConvProblem};

const MOST_PHASES: usize = 64;
/// A listed tap has a byte for its element of the filter.
const MOST_TAPS: usize = 256;

#[derive(Debug, Clone)]
pub struct Phases {
    axes: [Axis; 3],
    /// The windows of the output's gradient, which hold the taps of every phase.
    pub sweeps: [Sweep; 3],
    /// For each phase, its taps as `ListedTap` has them.
    taps: Vec<Vec<u32>>,
}

impl Phases {
    pub fn of(conv: &ConvProblem) -> Option<Self> {
        let axes = conv.axes;
        let count = axes.iter().map(|axis| axis.stride).fold(1, usize::saturating_mul);
        if count > MOST_PHASES || conv.taps() > MOST_TAPS {
            return None;
        }
        let sweeps = axes.each_ref().map(sweep);
        let mut taps = vec![Vec::new(); count];
        // Backwards, so that a phase reads its window from first to last.
        for element in (0..conv.taps()).rev() {
            let (mut word, mut phase, mut radix) = ((element as u32) << 24, 0, conv.taps());
            for (i, axis) in axes.iter().enumerate() {
                radix /= axis.filter;
                let (own_phase, offset) = link(axis, element / radix % axis.filter);
                phase = phase * axis.stride + own_phase;
                word |= u32::from(u8::try_from(offset - sweeps[i].corners.lower).ok()?) << (8 * i);
            }
            taps[phase].push(word);
        }
        Some(Self { axes, sweeps, taps })
    }

    pub fn count(&self) -> usize {
        self.taps.len()
    }

    /// `tap_depth` is the depth of one tap.
    pub fn describe(&self, launch: &mut LaunchBuilder, tap_depth: usize) {
        launch.table("listed_taps", &self.taps.concat());
        if self.count() > 1 {
            let start = |phase: usize| self.taps[..phase].iter().map(Vec::len).sum::<usize>();
            let depths = (0..=self.count()).map(|phase| (start(phase) * tap_depth) as u32);
            launch
                .table("phase_depths", &Vec::from_iter(depths))
                .fixed_list("phases", &self.axes.map(|axis| axis.stride))
                .size_list("image_size", &self.axes.map(|axis| axis.input));
        }
    }
}

/// The phase that a filter's element reaches, and the offset of the output that it reads there:
/// input `u * stride + phase` reads output `u + offset`.
fn link(axis: &Axis, element: usize) -> (usize, isize) {
    let shift = (element * axis.dilation) as isize - axis.padding as isize;
    let stride = axis.stride as isize;
    (shift.rem_euclid(stride) as usize, -shift.div_euclid(stride))
}

fn sweep(axis: &Axis) -> Sweep {
    let [lower, last] = [axis.filter - 1, 0].map(|element| link(axis, element).1);
    let (size, count) = (axis.output(), axis.input.div_ceil(axis.stride));
    let corners = WindowAxis { lower, upper: lower + count as isize - size as isize, step: 1 };
    Sweep { size, corners, filter: (last - lower) as usize + 1, dilation: 1 }
}
