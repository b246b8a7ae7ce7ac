//! Every coefficient of the cost models, by name. Each is in cycles, unless it says otherwise.

macro_rules! coefficients {
    ($($section:ident: $type:ident { $($name:ident,)* })*) => {
        /// The coefficients for one architecture. All are positive.
        #[derive(Debug, Clone, Default, PartialEq)]
        pub struct Costs {
            $(pub(in crate::cuda) $section: $type,)*
        }

        $(#[derive(Debug, Clone, Default, PartialEq)]
        pub(in crate::cuda) struct $type {
            $(pub $name: f64,)*
        })*

        impl Costs {
            /// Each with the name that files know it by.
            pub(super) fn named(&mut self) -> Vec<(&'static str, &mut f64)> {
                vec![$($((
                    concat!(stringify!($section), ".", stringify!($name)),
                    &mut self.$section.$name,
                ),)*)*]
            }
        }
    };
}

coefficients! {
    // What the tensor-core families' models share.
    common: CommonCosts {
        l2_rate,            // Bytes that a multiprocessor draws from L2 in a cycle
        memory_rate,        // Bytes that the GPU moves to or from memory in a cycle
        adding_launch,      // The launch that adds the parts of split-K
        adding_rate,        // Its partial sums in a cycle
        placing,            // Instructions to place an element for the epilogue
        epilogue_rate,      // A warpgroup's instructions of the epilogue in a cycle
        second_pass_launch, // A pass for sums that the kernel does not gather
    }
    // Copies that put a tensor in the order which a kernel reads.
    packing: PackingCosts {
        element_tile,   // A tile of a copy by single elements
        unit_tile,      // One by whole units
        copy_launch,    // The copies before a product, or the one after
        pixel_issue,    // Weight of issuing, in a block that packs pixels
        pixel_stores,   // Its stores
        pixel_launch,   // Its launch
        pixel_traffic,  // Its bytes of memory for each that it packs
        weight_rate,    // Units of weights packed in a cycle
        weight_traffic, // Bytes of memory for each that L2 cannot keep
        filters_launch, // The launch that puts a weight gradient in order
        crossing_weights, // Factor on packing weights whose units do not lie together
    }
    // Loads of flat pixels.
    gather: GatherCosts {
        narrow_wait,     // The wait for very many 2-byte loads
        wait,            // That for any others
        edge,            // More for a load, where rows mix
        decoding,        // More for a load that finds its own place
        unit,            // Each unit that is stored
        shuffle,         // More for each doubling of the vector
        pass,            // Each pass of a thread
        load,            // Each load
        line_wavefronts, // Wavefronts for a line that a warp touches
        unit_wavefronts, // Those for a unit that is stored
        straddle,        // Further lines that an access touches by straddling
    }
    // Stores of flat pixels.
    scatter: ScatterCosts {
        matrix_staging, // A pixel through shared memory, by `stmatrix`
        staging,        // By plain stores
        placing,        // More for a store that finds its own place
        gaps,           // More for a line with gaps between the lanes
        batch,          // Each batch of pixels
        store,          // Each store by a warp
        line,           // Each line that it touches
        plane_staging,  // A pixel through shared memory, to be realigned
        plane_lines,    // Storing those of a tile's first image
        plane_rest,     // Storing one of a later image
        plane_padding, // More for staging a pixel among padding
        narrow_runs, // More for a line of channels that start inside a sector
    }
    hopper_conv: HopperConvCosts {
        batch,            // Each batch of `wgmma`
        source_traffic,   // Bytes from L2 for each of the source
        weight_traffic,   // For each of the streamed weights
        issue,            // Weight of issuing, in a gather's latency
        two_teams,        // The share of that latency which two teams leave
        operand_reads,    // Weight of `wgmma`'s reads, in shared memory's time
        filling,          // Weight of filling a stage, there
        ping_pong_work,   // In ping-pong, the share of a consumer's work that shows
        ping_pong_stores, // That of its stores
        mainloop,         // Otherwise, the weight of the mainloop
        stores,           // That of the stores
        launch,           // The launches
        first_gather,     // The share of a gather's latency before the first product
        traffic,          // Bytes of memory for each of the tensors'
        congestion, // More for a gather's wait, while a result streams to memory
        lone_launch, // The launch, if none packs before it
        mapped_traffic, // Bytes from L2 for each of a mapped source
        mapped_row, // TMA's time for a row of it
        mapped_line, // And for each pixel
        mapped_filling, // Weight of its bytes, in shared memory
        mapped_latency, // The wait for a stage of it
        weight_line, // TMA's time for a line of mapped weights
        first_lines, // The share of TMA's time for the first stages that shows
        absent_weights, // More for lines of them that are out of bounds
        absent_line, // More for a line of a mapped source that lies in the padding
        unaligned_lines, // Factor on mapped lines that straddle two
        uneven_weights, // L2's time for each byte of weights, if phases have unequal taps
        cold_weights, // The share of memory's time for mapped weights that shows
        strided_lines, // Factor on those that skip pixels
        refetching, // Weight of the lines that a strided gather fetches again, in its latency
        imbalance, // The power by which a block's heavier phases show
        cut_reads, // More bytes of memory for each that a gather leaves of a line
        cut_writes, // And for each that a store leaves
    }
    hopper_weight_grad: HopperWeightGradCosts {
        product,         // Each column of a `wgmma`
        step,            // A consumer's step
        step_block,      // More for each block of rows
        step_column,     // And for each of its columns
        stage_traffic,   // Bytes from L2 for each of a stage
        single_channels, // Factor on storing channels-last TF32
        gather_wait,     // A gather's wait
        issue,           // Weight of issuing, in its latency
        wavefront,       // Weight of its wavefronts
        two_teams,       // The share of that latency which two teams leave
        three_teams,     // And three
        operand_reads,   // Shared memory's time for a block's fragments
        filling,         // Weight of filling a stage, there
        stage,           // Handing a stage over
        store,           // Storing a column of a block
        first_gather,    // Gathers' latencies before the first product
        wave,            // Starting a wave
        launch,          // The launches
        traffic,         // Bytes of memory for each of the tensors'
        adding_rate,     // Partial sums added in a cycle
    }
    hopper_patch_grad: HopperPatchGradCosts {
        product, // Weight of a `wgmma`
        throttling, // More when every multiprocessor is busy
        shared, // Weight of the time in shared memory
        stage_traffic, // Bytes from L2 for each of a stage
        load_power, // The share of their time that shows anyway
        line, // TMA's time for a line
        unaligned_lines, // Factor on lines that straddle two
        absent_line, // More for one that is out of bounds
        ragged_line, // And for one that ends there
        load_latency, // A load from memory
        stage, // Handing a stage over
        ends, // The stages that filling and draining the ring add
        store, // Storing a column of a consumer
        traffic, // Bytes of memory for each of the tensors'
        idle_power, // The power by which idle multiprocessors slow memory
        launch, // The launches
        adding_rate, // Partial sums added in a cycle
        ordering, // The splits that storing the result is worth
        short_runs, // The bytes that each row of a patch adds to that
    }
    hopper_matmul: HopperMatmulCosts {
        unaligned_lines,   // Factor on loading lines that straddle two
        uneven_multicast,  // The share of L2's time that multicast of odd boxes leaves
        multicast,         // And otherwise
        im2col_line,       // Each line in TMA's im2col mode
        exposed_loads,     // More for a `wgmma` of a swapped factor, in ping-pong
        shortest_stage,    // The least that a stage takes
        load_power,        // The share of the loads' time that always shows
        box_store,         // Each byte of a row that is stored in boxes
        cut_boxes,         // Factor on that where boxes cut lines
        spilled_register,  // The share of the steps' time that each one adds
        direct_store,      // Each byte stored from registers
        partial_store,     // Each byte of split-K's sums
        cooperative_steps, // The share of the epilogue's time that shows in a cooperative tile
        tile,              // Starting a tile's stores
        saturation,        // The share of the multiprocessors that keeps memory busy
        idle_power,        // The power by which fewer slow it
        cluster,           // Starting in clusters
        launch,            // The launch
        flat_scale,        // Puts a convolution's cycles on the scale of the flat families'
        inflow_rate, // Bytes that a multiprocessor takes in a cycle, if L2 keeps up
        load_latency, // From a stage's release until it is full again
        ragged_line, // More for a line that ends out of bounds
        throttling, // The slowing of products when all multiprocessors multiply
        lone_consumer, // Factor on the products of a consumer that has no other
        turn, // Passing the turn, in ping-pong
        swapped_store, // Each byte of a swapped tile
        phase_store, // Each byte of a strided data gradient
        cut_sectors, // Factor on storing rows that start inside a sector
        traffic, // Bytes of memory for each of the tensors'
        strided_lines, // Factor on loading the windows of a stride
        phase_start, // Starting each further phase
        run_store, // Each byte of a row that is finished in runs
        absent_line, // A line that is wholly out of bounds
        second_reads, // More of those for each of a factor's that several clusters read
        half_lines, // Factor on loading lines that start in the middle of one
        cut_lines, // More bytes of memory for each of a result's, if tiles cut its lines
        drift, // Those for each beyond L2, if a split's tiles drift apart
        narrow_panels, // Factor on loading panels of half lines
        padding_line, // More for a line of a window that lies in the padding
        transposed_lines, // Factor on L2's time for a transposed factor
        adjoining_line, // TMA's time for a window's line, if it follows the one before in memory
        cut_line_sectors, // Factor on loading transposed lines that start inside a sector
        short_ring, // Factor on a stage, if a ring of three streams a weight from memory
        short_line, // More for a factor's only line, if it is cut short and starts anywhere
        cut_panels, // More bytes of memory for each that a transposed weight's tiles leave unused
        halved_lines, // Factor on L2's time, if a cluster shares a tile
        common_multicast, // The share of L2's time that multicast leaves of a weight that neighbours load too
        joining, // Adding the halves of a tile that a cluster shares
        joined_sum, // More for each of its sums
    }
    hopper_thirds: HopperThirdsCosts {
        placing,            // Finding the places of a stage's loads
        unit_wavefronts,    // Their wavefronts, by whole units
        run,                // More for each run of single elements
        element_wavefronts, // Their wavefronts, by single elements
        issue,              // Cutting and issuing a stage
        chain_issue,        // Weight of that, in one consumer's chain
        chain_wait,         // Its wait
        shortest_stage,     // The least that a stage takes
        tile,               // Starting a tile's stores
        store,              // Storing a column
        launch,             // The launch that packs
        packing,            // Weight of its traffic
    }
    // The three families on `mma.sync`.
    ampere: AmpereCosts {
        product,        // Each `mma.sync`, on a scheduler's tensor core
        product_issue,  // Issuing one
        matrix_load,    // Each `ldmatrix`, in shared memory
        load_issue,     // Issuing one
        rounding,       // Rounding its values to TF32
        copy,           // Issuing a `cp.async`
        line_copy,      // That of a product's factor, whose address is nearly known
        placing,        // More for each pixel that a thread places
        gather_issue,   // Weight of issuing a gather
        wavefront,      // Weight of a gather's wavefronts
        gaps,           // Weight of what it draws from L2 and does not need
        half_lines,     // Factor on loading lines of 64 bytes
        l2_traffic,     // Weight of the bytes from L2
        barrier,        // The wait at a step's barrier
        masked_step,    // Finding the next tap that has weights
        exposed_issue,  // The share of issuing loads for which a block's tensor cores idle
        read,           // The wait for each set of fragments
        latency,        // A load from memory
        gather_latency, // That of a gather
        queueing,       // The share of its time in L2 for which its block waits
        stash,          // The wait for its stores
        start,          // A block's time before its first product
        stores,         // Weight of its epilogue
        two_stores,     // Factor on that with two warpgroups
        shared_stores,  // The share of it that other blocks cannot use
        stage_rate,     // The bytes of a stage that arrive in a cycle, once its first has
        slab_store,     // Storing a product's fragment
        partial_store,  // Storing a weight gradient's fragment
        overlap,        // The share of a block's waits that shows beside other blocks
        unhidden,       // That of what they are too few to hide
        evening,        // The power by which a last wave costs less than a whole one
        launch,         // The launches
        traffic,        // Bytes of memory for each of the tensors'
        few_warps,      // More, if each multiprocessor runs one warp
        adding_rate,    // A weight gradient's partial sums added in a cycle
        window_digits, // Finding a window or a tap, in a product
        window_copy, // More for each `cp.async` from a window
        crowded_half_lines, // Factor on a product whose blocks copy half lines side by side
        lone_warps, // Factor on a convolution that gives each scheduler one warp
    }
    portable: PortableCosts {
        unit_rate,     // Whole units loaded in a cycle
        element_rate,  // Single elements loaded in a cycle
        tensor_rate,   // Products in a cycle on tensor cores, times an element's bytes
        core_rate,     // The same on CUDA cores
        step,          // Each step of the mainloop
        store_rate,    // Elements stored in a cycle
        crowding,      // Factor on threads with 128 sums
        latency,       // A step's wait for its loads
        single_load,   // More for each single element of a thread
        adding_launch, // The launch that adds the parts of split-K
        adding_rate,   // Its partial sums in a cycle
    }
    direct: DirectCosts {
        memory_rate,    // A multiprocessor's bytes of memory in a cycle
        l2_rate,        // And of L2
        memory_latency, // A load from memory
        l2_latency,     // One from L2
        issue,          // The cycles of an instruction, for a warp that runs alone
        exchange_issue, // Instructions to pass a sum to another thread
        exchange_l1,    // And cycles of shared memory
        start,          // A warp's first instructions
        staging_issue,  // Instructions to stage a weight
        staging_l1,     // And cycles of L1
        hiding,         // The latency that each instruction of a step hides
        exchange_wait,  // The wait for each sum that is passed
        piece,          // The bytes that memory loses on a part of a pixel
        adding_launch,  // The launch that adds a weight gradient's parts
        wave_start,     // Memory latencies that start a wave
        tail,           // The share of a wave by which the last thins out
    }
}
