//! The foldings that are worth costing for a convolution.

use super::form::{Flat, Folding};
use super::view::{Mixing, View};
use crate::backend::Sizes;
use crate::cuda::families::common::ranking::cheapest;
use crate::cuda::families::common::{Target, UNIT_BYTES};
use crate::problem::{ConvPass, ConvProblem};

/// Every folding that gives a different flat form and has a reason to be faster.
pub fn foldings(conv: &ConvProblem, target: Target) -> Vec<Folding> {
    let mut all = Vec::new();
    for merged in merges(conv) {
        for outputs in output_folds(conv, merged) {
            for unrolled in [[false; 3], [true, false, false], [true, true, false], [true; 3]] {
                for mixing in mixings() {
                    all.extend([1, 2, 4, 8].map(|vector| Folding {
                        outputs,
                        unrolled,
                        mixing,
                        merged,
                        vector,
                        follows_channels: false,
                        strip: None,
                    }));
                }
            }
        }
    }
    let mut distinct = Vec::new();
    for folding in all {
        let flat = Flat::new(conv, &folding, target.sizes, conv.numerics.dtype.bytes());
        let Some(flat) = flat.ok().filter(is_distinct) else { continue };
        let follows_channels = flat.source.has_narrow_runs() || flat.target.has_narrow_runs();
        let strips = [None].into_iter().chain(strips(&flat, target).map(Some));
        distinct.extend(strips.map(|strip| Folding { follows_channels, strip, ..folding }));
    }
    distinct
}

/// Where a tile has a halo of whole lines: of the strips of about 16, 32 and 64 pixels, those that
/// pad the least.
fn strips(flat: &Flat, target: Target) -> impl Iterator<Item = usize> {
    let [planes, lines, line] = flat.axes;
    // A strip of a plane is short runs of memory, which must at least be whole units.
    let stays_fast = |view: &View| view.run > 1 || view.access_bytes() == UNIT_BYTES;
    let is_wanted = target.sizes == Sizes::Fixed
        && stays_fast(&flat.source)
        && stays_fast(&flat.target)
        && planes.reach() + lines.reach() > 0;
    let (halo, vector) = (line.reach() + flat.lead, flat.folding.vector);
    [12, 24, 48].into_iter().filter(move |&least| is_wanted && least > 2 * halo).filter_map(
        move |least| {
            let widths = (least..2 * least).rev().filter(|strip| strip.is_multiple_of(vector));
            let padded = |&strip: &usize| {
                line.outputs().div_ceil(strip) * (strip + halo).next_multiple_of(vector)
            };
            widths.filter(|strip| 3 * strip < 2 * line.outputs()).min_by_key(padded)
        },
    )
}

/// The `count` forms of least `effort`, and the least of each other way to unroll or cut. Unrolling saves
/// padding but may leave no good tile, which `effort` cannot see.
pub fn promising(
    flats: impl Iterator<Item = Flat>,
    count: usize,
    effort: impl Fn(&Flat) -> f64,
) -> Vec<Flat> {
    let mut chosen: Vec<Flat> = Vec::new();
    for flat in cheapest(usize::MAX, flats.map(|flat| (flat, effort(&flat)))) {
        let way = |flat: &Flat| (flat.folding.unrolled, flat.strips > 1);
        let is_new = chosen.iter().all(|other| way(other) != way(&flat));
        if chosen.len() < count || is_new {
            chosen.push(flat);
        }
    }
    chosen
}

fn mixings() -> impl Iterator<Item = [Mixing; 2]> {
    const ALL: [Mixing; 3] = [Mixing::None, Mixing::Width, Mixing::All];
    ALL.into_iter().flat_map(|source| ALL.map(|target| [source, target]))
}

/// Whether each of a folding's choices has an effect.
fn is_distinct(flat: &Flat) -> bool {
    let Folding { unrolled, mixing, vector, .. } = flat.folding;
    let mixes = [flat.source, flat.target].iter().zip(mixing).all(|(view, mixing)| match mixing {
        Mixing::None => true,
        Mixing::Width => view.is_mixed(2),
        Mixing::All => view.is_mixed(0) || view.is_mixed(1),
    });
    let innermost = unrolled.iter().rposition(|&unrolled| unrolled);
    let unrolls = innermost.is_none_or(|i| {
        let source = flat.axes[i].source;
        (source.count - 1) * source.phase_step >= source.step
    });
    mixes && unrolls && flat.source.vector.max(flat.target.vector) >= vector
}

/// Narrow groups merge until they fill a block of rows.
fn merges(conv: &ConvProblem) -> Vec<usize> {
    let widest = conv.in_channels.max(conv.out_channels);
    let fits = |merged: &usize| conv.groups.is_multiple_of(*merged) && merged * widest <= 64;
    let mut merges: Vec<_> = (2..=64).rev().filter(fits).take(3).collect();
    merges.push(1);
    merges
}

/// Outputs fold while the rows are fewer than a block.
fn output_folds(conv: &ConvProblem, merged: usize) -> Vec<[usize; 3]> {
    let rows = match conv.pass {
        ConvPass::Forward => conv.out_channels,
        ConvPass::InputGrad => {
            conv.axes.iter().fold(conv.in_channels, |rows, axis| rows.saturating_mul(axis.stride))
        }
        ConvPass::WeightGrad => usize::MAX,
    };
    let room = (64 / merged / rows).max(1);
    let along = |i: usize| {
        let most = if conv.axes[i].filter == 1 { 1 } else { conv.axes[i].output() };
        [1, 2, 4, 8].into_iter().filter(move |&outputs| outputs <= most)
    };
    along(0)
        .flat_map(|depth| {
            along(1).flat_map(move |height| along(2).map(move |width| [depth, height, width]))
        })
        .filter(|outputs| {
            let total: usize = outputs.iter().product();
            total == 1 || (total <= room && 4 * total > room)
        })
        .collect()
}
