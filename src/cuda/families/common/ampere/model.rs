//! The time of a grid of blocks that each load, multiply and store, and that overlap each other.

use super::occupancy::{Occupancy, WarpTile};
use crate::cuda::families::common::cost::slowest;
use crate::cuda::families::common::target::Target;

/// What a block does between two barriers.
#[derive(Debug, Clone, Copy)]
pub struct StepWork {
    /// The pairs of units of depth that it multiplies.
    pub depth: f64,
    /// What it draws from L2.
    pub bytes: f64,
    /// Each warp's cycles to issue its loads.
    pub issue: f64,
    /// The loads' cycles of L1 and shared memory.
    pub wavefronts: f64,
    /// The least that it takes for its loads to come in time.
    pub latency: f64,
    /// Any further wait.
    pub wait: f64,
}

/// What each block of a launch does.
#[derive(Debug, Clone, Copy)]
pub struct BlockWork {
    pub occupancy: Occupancy,
    pub warp: WarpTile,
    pub steps: f64,
    pub step: StepWork,
    /// The cycles of its epilogue, if it ran alone.
    pub stores: f64,
}

impl BlockWork {
    /// For `blocks` blocks that together move `bytes` to or from memory.
    pub fn cycles(&self, blocks: usize, bytes: usize, target: Target) -> f64 {
        let Self { occupancy, warp, steps, step, stores } = *self;
        let costs = &target.costs.ampere;
        let [products, loads] = [warp.products(), warp.loads()].map(|n| step.depth * n as f64);
        let schedulers = |blocks: usize| (blocks * occupancy.warps).div_ceil(4) as f64;
        let wave = |together: usize| {
            let blocks = together as f64;
            let tensor_cores = schedulers(together) * costs.product * products;
            let issue = schedulers(together)
                * (costs.product_issue * products + costs.load_issue * loads + step.issue);
            let reads = costs.matrix_load * occupancy.warps as f64 * loads;
            let shared = blocks * (reads + step.wavefronts);
            let l2 = blocks * costs.l2_traffic * target.l2_cycles(step.bytes);
            let busy = slowest([tensor_cores, issue, shared, l2]);
            // What other blocks can hide.
            let waits = costs.barrier
                + step.wait
                + costs.exposed_issue * step.issue
                + costs.read * step.depth;
            let alone = slowest([busy / blocks + waits, step.latency]);
            let own = costs.start + steps * alone + costs.stores * stores;
            let all = steps * busy + costs.shared_stores * blocks * stores;
            all + costs.overlap * (own - all / blocks).max(0.0)
                + (own - all).max(0.0) * costs.unhidden
        };
        // Blocks start as others end, so the last wave's cost lies between its share and its whole.
        let each = blocks as f64 / target.gpu.multiprocessors as f64;
        let time = |count: usize| {
            let (whole, rest) = (count / occupancy.blocks, count % occupancy.blocks);
            whole as f64 * wave(occupancy.blocks) + if rest > 0 { wave(rest) } else { 0.0 }
        };
        let most = time(each.ceil() as usize);
        let busiest = most * (each.max(1.0) / each.ceil()).powf(costs.evening);
        // Few warps leave memory idle while they multiply.
        let warps = each.min(occupancy.blocks as f64) * occupancy.warps as f64;
        let traffic = costs.traffic + costs.few_warps / warps;
        costs.launch + slowest([busiest, traffic * target.memory_cycles(bytes)])
    }
}
