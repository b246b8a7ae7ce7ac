//! A model of the time of `hopper_matmul/matmul.cu`.

use super::tiles::{MatmulTiles, Shared, Storing};
use crate::cuda::families::common::hopper::{self, LINE_BYTES};
use crate::cuda::families::common::lined::{LinedGemm, Source};
use crate::cuda::families::common::{Target, slowest};
use crate::problem::ConvProblem;

/// Puts a convolution's cycles on the scale of the flat families' models.
pub fn on_flat_scale(cycles: f64, conv: &ConvProblem, target: Target) -> f64 {
    target.costs.hopper_matmul.flat_scale * cycles + target.first_pass_cycles(conv, false)
}

/// The cycles for which a factor's stage keeps L2 busy, the way into a multiprocessor, and TMA.
fn load_cycles(
    product: &LinedGemm,
    tiles: &MatmulTiles,
    factor: usize,
    target: Target,
) -> [f64; 3] {
    let costs = &target.costs.hopper_matmul;
    let count = [tiles.rows.min(product.rows), tiles.loaded_columns(product)][factor];
    // A line that straddles two of L2's takes more requests.
    let alignment = product.line_alignment(factor, [tiles.rows, tiles.columns][factor]);
    let straddling = match alignment {
        _ if tiles.panels(product)[factor] < product.line() => costs.narrow_panels,
        LINE_BYTES => 1.0,
        64 => costs.half_lines,
        ..32 if product.transposed[factor] => costs.cut_line_sectors,
        _ => costs.unaligned_lines,
    };
    let lines = count as f64 * straddling;
    let is_shared = tiles.shared == [Shared::Input, Shared::Weight][factor];
    // In a single wave, neighbouring clusters load a weight together, which already saves some.
    let is_common = factor == 1
        && tiles.band_rows(product, target) > 1
        && tiles.jobs(product) == tiles.clusters(product, target);
    let (share, gatherers) = match tiles.boxes(product)[factor] {
        _ if tiles.shared == Shared::Sums => (costs.halved_lines, 1.0),
        _ if !is_shared => (1.0, 1.0),
        _ if is_common => (costs.common_multicast, 2.0),
        // Blocks that share an odd number of boxes load unequal parts of them.
        boxes if boxes > 1 && boxes % 2 == 1 => (costs.uneven_multicast, 2.0),
        _ => (costs.multicast, 2.0),
    };
    let crossing = if product.transposed[factor] { costs.transposed_lines } else { 1.0 };
    let (each_line, striding) = match product.sources[factor] {
        Source::Windows(it) => {
            let (line, striding) = match it.is_strided() {
                true => (costs.im2col_line, costs.strided_lines),
                false if it.pitch == product.line() => (costs.adjoining_line, 1.0),
                false => (costs.im2col_line, 1.0),
            };
            (line + costs.padding_line * it.padding(), striding)
        }
        _ => (0.0, 1.0),
    };
    let bytes = lines * LINE_BYTES as f64;
    let is_short = !product.transposed[factor] && product.depth < product.line() && alignment < 64;
    let gathering = lines * each_line
        + f64::from(is_short) * count as f64 * costs.short_line
        + product.ragged_lines(factor, count) * costs.ragged_line
        + product.absent_lines(factor, count) * costs.absent_line;
    [
        target.l2_cycles(crossing * striding * share * bytes),
        bytes / costs.inflow_rate,
        gathering / gatherers,
    ]
}

/// One step of the mainloop, while a share of the multiprocessors is `busy`.
fn stage_cycles(product: &LinedGemm, tiles: &MatmulTiles, busy: f64, target: Target) -> f64 {
    let costs = &target.costs.hopper_matmul;
    // A consumer that works alone cannot hide the loads of a swapped factor.
    let exposed = if product.swapped && tiles.alternate { costs.exposed_loads } else { 0.0 };
    let instruction = hopper::wgmma_cycles(tiles.columns * product.products) + exposed;
    let lonely = if tiles.consumers() == 1 { costs.lone_consumer } else { 1.0 };
    let products = 4.0 * tiles.rows.div_ceil(64) as f64 * instruction * lonely;
    let [input, weight] = [0, 1].map(|factor| load_cycles(product, tiles, factor, target));
    let [from_l2, inflow, gathering] = [0, 1, 2].map(|i| input[i] + weight[i]);
    let in_flight = tiles.room(product, target).map_or(1, |room| room.stages - 1);
    let streams_weight = tiles.counts(product)[0] == 1
        && !product.transposed[1]
        && product.bytes(1) > hopper::L2_BYTES;
    let starving = if streams_weight && in_flight < 3 { costs.short_ring } else { 1.0 };
    let limits = [
        products * (1.0 + costs.throttling * busy),
        from_l2 * busy,
        inflow,
        gathering,
        costs.load_latency / in_flight as f64,
        costs.shortest_stage,
    ];
    // Loads that keep up still cost power, and so clock speed.
    starving * slowest(limits) + costs.load_power * from_l2 * busy
}

/// Storing one row of a tile.
fn row_cycles(product: &LinedGemm, tiles: &MatmulTiles, target: Target) -> f64 {
    let (costs, bytes) = (&target.costs.hopper_matmul, product.numerics.dtype.bytes());
    let cutting = if tiles.row_alignment(product) >= 32 { 1.0 } else { costs.cut_sectors };
    let (stored_bytes, each) = match tiles.storing(product) {
        Storing::Swapped => (bytes * tiles.columns, costs.swapped_store),
        _ if tiles.split(product).count > 1 => {
            (4 * tiles.columns * product.products, costs.partial_store)
        }
        Storing::Runs => {
            // A box that is not whole takes as long as one that is, and its stores cut lines.
            let cut = if tiles.columns.is_multiple_of(32) { 1.0 } else { costs.cut_boxes };
            let boxed = tiles.columns.next_multiple_of(64);
            (product.epilogue.staged_bytes() * boxed, costs.run_store * cut)
        }
        _ if tiles.stores_by_tma(product) => {
            ((bytes * tiles.columns).next_multiple_of(LINE_BYTES), costs.box_store * cutting)
        }
        _ if product.phase_count() > 1 => (bytes * tiles.columns, costs.phase_store * cutting),
        _ => (bytes * tiles.columns, costs.direct_store * cutting),
    };
    stored_bytes as f64 * each
}

/// What a tile leaves unused of the lines at its edges in a transposed weight that it alone streams,
/// for each byte of its width.
fn cut_panels(product: &LinedGemm, tiles: &MatmulTiles) -> f64 {
    let streams = product.transposed == [false, true]
        && matches!(product.sources[1], Source::Matrix(_))
        && tiles.counts(product)[0] == 1;
    let width = (tiles.columns * product.numerics.dtype.bytes()).max(LINE_BYTES);
    let unused = LINE_BYTES - product.line_alignment(1, tiles.columns);
    f64::from(streams && tiles.columns < product.columns) * unused as f64 / width as f64
}

/// Moving the tensors. Each half of L2 has to get a line that its multiprocessors read.
fn memory_cycles(product: &LinedGemm, tiles: &MatmulTiles, target: Target) -> f64 {
    let (costs, epilogue) = (&target.costs.hopper_matmul, &product.epilogue);
    let [row_tiles, column_tiles] = tiles.counts(product);
    let read_again = [(0, column_tiles), (1, row_tiles)]
        .map(|(factor, readers)| if readers > 1 { product.bytes(factor) } else { 0 });
    let moved = epilogue.tensor_bytes + epilogue.side_bytes() - product.skipped_bytes;
    // A split's tiles read the same lines at the same time, unless one has less to load and runs ahead.
    let panels = tiles.panels(product);
    let is_short = |count: usize, size: usize, all, panel| count > 1 && count * size >= all + panel;
    let drifts = tiles.split(product).count > 1
        && (is_short(row_tiles, tiles.rows, product.rows, panels[0])
            || is_short(column_tiles, tiles.loaded_columns(product), product.columns, panels[1]));
    let drifted = usize::from(drifts) * moved.saturating_sub(hopper::L2_BYTES / 2);
    let cuts_lines = !product.swapped && tiles.row_alignment(product) < LINE_BYTES;
    costs.traffic * target.memory_cycles(moved)
        + costs.cut_panels * cut_panels(product, tiles) * target.memory_cycles(product.bytes(1))
        + costs.cut_lines * target.memory_cycles(usize::from(cuts_lines) * epilogue.result_bytes())
        + costs.drift * target.memory_cycles(drifted)
        + costs.second_reads * target.memory_cycles(read_again.iter().sum())
}

/// A rough time of all the launches.
pub fn cycles(product: &LinedGemm, tiles: &MatmulTiles, target: Target) -> f64 {
    let (costs, splits) = (&target.costs.hopper_matmul, tiles.split(product).count);
    costs.launch
        + kernel_cycles(product, tiles, target)
        + costs.cluster * (tiles.cluster() - 1) as f64
        + target.second_pass_cycles(&product.epilogue, tiles.can_carry(product, target))
        + product.other_cycles(splits, target)
}

/// The busiest multiprocessor's products, loads and stores.
pub fn kernel_cycles(product: &LinedGemm, tiles: &MatmulTiles, target: Target) -> f64 {
    let costs = &target.costs.hopper_matmul;
    let (jobs, clusters) = (tiles.jobs(product), tiles.clusters(product, target));
    let running = clusters.min(target.gpu.multiprocessors.div_ceil(tiles.cluster()));
    let waves = jobs.div_ceil(running) as f64;
    let busy = (jobs * tiles.cluster()) as f64 / (waves * target.gpu.multiprocessors as f64);
    let sum = tiles.split(product).steps as f64 * stage_cycles(product, tiles, busy, target)
        + (product.phase_count() - 1) as f64 * costs.phase_start;
    let (rows, stored) = (tiles.rows.min(product.rows), row_cycles(product, tiles, target));
    let by_runs = tiles.storing(product) == Storing::Runs;
    let boxed = tiles.columns.next_multiple_of(if by_runs { 64 } else { 1 });
    // Two warpgroups that share a tile also hide each other's waits.
    let steps = target.epilogue_cycles(&product.epilogue, rows * boxed)
        * if tiles.alternate { 1.0 } else { costs.cooperative_steps };
    let stores = product.phase_count() as f64 * (costs.tile + rows as f64 * stored + steps);
    let spills = costs.spilled_register * tiles.spilled_registers(product) as f64 * steps;
    let sent = (rows.max(16) * tiles.columns * product.products) as f64;
    let joining = costs.joining + costs.joined_sum * sent;
    let tail = spills + if tiles.shared == Shared::Sums { joining } else { 0.0 };
    let busiest = match tiles.alternate {
        true => waves * slowest([sum + costs.turn, stores]) + stores,
        false => waves * (sum + stores),
    };
    // It takes the loads of nearly every multiprocessor to keep memory busy.
    let memory = memory_cycles(product, tiles, target)
        * (costs.saturation / busy).max(1.0).powf(costs.idle_power);
    slowest([busiest, memory]) + waves * tail
}
