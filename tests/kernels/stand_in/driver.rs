//! What the CUDA driver refuses, refused here too.

use naiad::cuda::program::{Gpu, Launch, TensorMap, WindowAxis};

use crate::Outcome;

const MAX_RANK: usize = 5;

fn require(rules: &[(bool, &str)], subject: impl std::fmt::Debug) -> Outcome<()> {
    match rules.iter().find(|(holds, _)| !holds) {
        Some((_, rule)) => Err(format!("{rule}: {subject:?}")),
        None => Ok(()),
    }
}

pub fn check_launch(launch: &Launch, gpu: &Gpu) -> Outcome<()> {
    let grid = launch.grid;
    let largest_cluster = if gpu.capability >= 90 { 8 } else { 1 };
    let rules = [
        ((1..1 << 31).contains(&grid.blocks), "a grid has 1 to 2^31 - 1 blocks"),
        ((1..=1024).contains(&grid.threads), "a block has 1 to 1,024 threads"),
        ((1..=largest_cluster).contains(&grid.cluster), "the GPU has no such cluster"),
        (grid.blocks.is_multiple_of(grid.cluster), "a grid is whole clusters"),
        (grid.shared_bytes <= gpu.shared_bytes, "the GPU has less shared memory"),
        (launch.parameters.len() <= 4096, "parameters take at most 4 KiB"),
    ];
    require(&rules, (&launch.kernel.name, grid))
}

/// The `Tiling` of `machine/copies.cpp`, under the rules of `cuTensorMapEncode*`.
pub fn encode(map: &TensorMap, address: usize) -> Outcome<Vec<u8>> {
    let (rank, element) = (map.sizes.len(), map.dtype.bytes());
    let mut corners = map.windows.iter().flat_map(|axis| [axis.lower, axis.upper]);
    let limit = if rank == 5 { 16 } else { 128 };
    let rules = [
        (address != 0 && address.is_multiple_of(16), "a tensor is aligned to 16 bytes"),
        ((1..=MAX_RANK).contains(&rank), "a tensor has 1 to 5 dimensions"),
        (
            map.tile.len() + map.windows.len() == rank && map.strides.len() + 1 == rank,
            "the ranks differ",
        ),
        (map.sizes.iter().all(|size| (1..1 << 32).contains(size)), "a size is out of range"),
        (map.strides.iter().all(|s| s % 16 == 0 && *s < 1 << 40), "strides are multiples of 16"),
        (map.tile.iter().all(|extent| (1..=256).contains(extent)), "a box's side is 1 to 256"),
        (
            [32, 64, 128].contains(&(map.tile[0] * element)),
            "the stand-in swizzles whole lines only",
        ),
        (map.windows.iter().all(|axis| (1..=8).contains(&axis.step)), "a window's step is 1 to 8"),
        (map.line_step <= 8 && map.line_step * map.tile[1] <= 256, "a box steps too far"),
        (corners.all(|corner| (-limit..limit).contains(&corner)), "a corner is out of range"),
        (!map.rounds_to_tf32 || element == 4, "only float32 rounds to TF32"),
    ];
    require(&rules, map)?;
    let padded = |list: &[usize]| [list, &[1; MAX_RANK][list.len()..]].concat();
    let wide = [vec![address], padded(&[&[element], &map.strides[..]].concat())].concat();
    let windows = |field: fn(&WindowAxis) -> isize| {
        [0, 1, 2].map(|i| map.windows.get(i).map_or(0, field) as usize).to_vec()
    };
    let short = [
        padded(&map.tile),
        vec![map.rounds_to_tf32.into(), map.line_step, map.windows.len()],
        windows(|axis| axis.lower),
        windows(|axis| axis.upper),
        windows(|axis| axis.step as isize),
    ];
    let wide = wide.into_iter().flat_map(usize::to_le_bytes);
    let sizes = padded(&map.sizes).into_iter().flat_map(|size| (size as u32).to_le_bytes());
    let short = short.concat().into_iter().flat_map(|field| (field as u16).to_le_bytes());
    Ok(wide.chain(sizes).chain(short).collect())
}
