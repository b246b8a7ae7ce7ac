//! The tiles of `hopper_conv/conv.cu` that are worth costing, ranked.

use super::maps::{self, SourceRows};
use super::model::cycles;
use super::schedule::{ConvSchedule, ConvTiles};
use crate::backend::Sizes;
use crate::cuda::families::common::flat::{Flat, Folding, Jobs, Sharing};
use crate::cuda::families::common::fusion::Epilogue;
use crate::cuda::families::common::split_k::{Split, fewest_splits};
use crate::cuda::families::common::{Target, cheapest, varied};
use crate::problem::ConvProblem;

pub(super) fn ranked(conv: &ConvProblem, target: Target) -> Vec<(ConvTiles, f64)> {
    let flats = Jobs::promising(conv, 10, target);
    let mut costed = Vec::new();
    for flats @ [whole, _] in flats {
        let is_mapped = SourceRows::suit(&whole, target);
        // With varying sizes, a short menu keeps a layer on a few kernels.
        let teams = if target.sizes == Sizes::Varying { 1..=1 } else { 0..=2 };
        let feeds: Vec<_> =
            teams.map(|teams| (teams, false)).chain(is_mapped.then_some((0, true))).collect();
        costed.extend(costed_tiles(conv, flats, &feeds, target));
        // Rows of narrow lines must be padded, to start on 128 bytes.
        for vector in [2, 4].into_iter().filter(|&it| is_mapped && whole.periods[2] % it != 0) {
            let padded =
                |splits| Jobs::flatten(conv, &Folding { vector, ..whole.folding }, splits, target);
            if let (Ok(whole), Ok(split)) = (padded(1), padded(2)) {
                costed.extend(costed_tiles(conv, [whole, split], &[(0, true)], target));
            }
        }
    }
    varied(costed, |a, b| {
        [
            a.folding == b.folding,
            a.folding.vector == b.folding.vector,
            a.sharing == b.sharing,
            a.job().rows() == b.job().rows(),
            a.width == b.width,
            a.units == b.units,
            a.teams == b.teams,
            (a.teams == 0) == (b.teams == 0),
            a.realigns == b.realigns,
            (a.maps_source, a.maps_weights) == (b.maps_source, b.maps_weights),
        ]
    })
}

/// A feed is the teams, and whether the source is mapped.
fn costed_tiles(
    conv: &ConvProblem,
    [whole, split]: [Flat; 2],
    feeds: &[(usize, bool)],
    target: Target,
) -> Vec<(ConvTiles, f64)> {
    let (epilogue, masks) = (Epilogue::of_conv(conv), whole.tap_masks());
    let varying = target.sizes == Sizes::Varying;
    let fewest = fewest_splits(conv.numerics, whole.depth());
    // With few rows, TMA would mostly fill in zeros. Beside a gather of planes it was slower too.
    let may_map =
        maps::suits_weights(&whole) && whole.source.lines_adjoin() && whole.target.channels >= 32;
    let weight_maps: &[bool] = if may_map { &[false, true] } else { &[false] };
    let mut costed = Vec::new();
    // In short planes most tiles reach into a second image.
    let is_worth_realigning = whole.target.has_loose_planes() && whole.target.plane() >= 512;
    let realigned = is_worth_realigning.then(|| shapes(&whole, true, target));
    for shape in shapes(&whole, false, target).into_iter().chain(realigned.into_iter().flatten()) {
        for units in [2, 4, 6, 8, 16].into_iter().filter(|&units| units < whole.source.units() + 2)
        {
            let chunks = whole.source.outer_phases() * whole.source.units().div_ceil(units);
            let filling =
                if varying { 1 } else { target.gpu.multiprocessors / shape.job().count(&whole) };
            let mut splits = [fewest, filling.max(fewest)]
                .map(|wanted| Split::new(chunks, wanted).count)
                .to_vec();
            splits.dedup();
            for splits in splits {
                let flat = if splits > 1 { &split } else { &whole };
                for &(teams, maps_source) in feeds {
                    for &maps_weights in weight_maps {
                        let tiles =
                            ConvTiles { units, teams, splits, maps_source, maps_weights, ..shape };
                        let schedule =
                            ConvSchedule::new(flat, &epilogue, masks.as_deref(), &tiles, target);
                        costed.extend(schedule.map(|schedule| (tiles, cycles(&schedule, target))));
                    }
                }
            }
        }
    }
    costed
}

/// Each way to arrange the consumers, at the widths that fill their last wave best.
fn shapes(flat: &Flat, realigns: bool, target: Target) -> Vec<ConvTiles> {
    let mut shapes = Vec::new();
    for sharing in [Sharing::Rows, Sharing::Pixels, Sharing::Turns] {
        for (blocks, widest) in [(1, 256), (2, 192)] {
            // Wider lines would leave the stages too little shared memory.
            let widest = if realigns { widest.min(512 / flat.target.bytes) } else { widest };
            let with = |width| ConvTiles {
                folding: flat.folding,
                sharing,
                blocks,
                width,
                units: 2,
                teams: 1,
                splits: 1,
                realigns,
                maps_source: false,
                maps_weights: false,
            };
            if with(0).job().rows() >= 2 * flat.target.folded_channels().next_multiple_of(64) {
                continue;
            }
            // With varying sizes, a short menu keeps a layer on a few kernels.
            if target.sizes == Sizes::Varying {
                shapes.push(with(256 / blocks));
                continue;
            }
            let cycles = |tiles: ConvTiles| {
                let waves = tiles.job().count(flat).div_ceil(target.gpu.multiprocessors);
                (tiles, (waves * (tiles.width + 16)) as f64)
            };
            let narrow = (48..=widest * 2 / 3).step_by(16).map(with).map(cycles);
            let wide = (48..=widest)
                .step_by(16)
                .filter(|&width| width > widest * 2 / 3)
                .map(with)
                .map(cycles);
            shapes.extend(cheapest(2, narrow).into_iter().chain(cheapest(3 - blocks / 2, wide)));
            // With too few tiles the sums are split, which suits a wider tile.
            shapes.extend(
                (with(128).job().count(flat) < target.gpu.multiprocessors / 2).then(|| with(128)),
            );
        }
    }
    shapes
}
