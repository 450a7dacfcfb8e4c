//! The constants of the wide and narrow kernels' cost model, which tools/tune.rs fits to times measured on an H100 and an H200.

use crate::arch::constants::constants;

constants! {
    /// Times are in microseconds, sizes in KB, and tensor-core work in thousands of clocks.
    Constants {
        narrow_launch = 0.0256,
        wide_launch = 0.192,
        launch_per_warp = 0.00993,
        /// Added when the next kernel cannot set up beside this one.
        exposed_set_up = 0.486,
        /// Where it can, the chance that its blocks land unevenly; more in clusters, and with several long blocks to an SM.
        oversubscription = 0.00205,
        cluster_oversubscription = 0.0789,
        crowded_oversubscription = 1.04,
        /// Added where a block has several tiles.
        repeated_oversubscription = 0.147,
        /// Saved for each microsecond of weights that are asked for early.
        head_start = 0.312,
        fill_per_kb = 0.0494,
        /// Added when the ring cannot hold all of a block's loads.
        first_refill = 0.124,
        tensor_clock = 0.562,
        /// The factor on that where an SM has no second warpgroup.
        lone_warpgroup = 1.26,
        scale_run = 0.00241,
        /// What a scale for each column adds to the tensor cores' time.
        row_scaling = 0.361,
        /// The same where the registers cannot hold its products with the tokens' scales.
        late_row_scaling = 0.607,
        narrow_latency = 0.0627,
        narrow_promotion = 0.00212,
        wide_latency = 0.0765,
        wide_promotion = 0.000188,
        sixteen_bit_latency = 0.079,
        ingest_per_kb = 0.00852,
        /// The cost to an SM of a byte that it gets by multicast, against a plain one.
        multicast_ingest = 1.37,
        load_latency = 1.65,
        /// The same where most loads hit L2, since several rows of tiles share the weights.
        shared_load_latency = 1.32,
        l2_per_mb = 0.0764,
        /// Time over that at nominal bandwidth.
        memory_read = 0.99,
        memory_write = 1.04,
        /// The share that this grows by for each share of idle SMs.
        idle_memory = 0.396,
        /// For each KB that the busiest SM loads beyond the mean.
        straggler_per_kb = 0.0116,
        /// The share of the weights' reading that is added when several rows of tiles wait for them.
        reread = 0.657,
        /// The share of a partial sum's loads that come from memory again. The fit has no such product.
        summed_reread = 0.25,
        wide_tile_change = 0.448,
        narrow_tile_change = 0.518,
        narrow_tile_per_kb = 0.0604,
        wide_tile_per_kb = 0.0173,
        /// Against the stores of a wide E4M3 tile in one piece, with plain output.
        second_piece_store = 0.514,
        sixteen_bit_store = 0.0657,
        gated_store = 1.3,
        staged_store = 1.63,
        /// Added to the last for the share of a tile that its staging cannot hold.
        cramped_store = 1.47,
        /// The factor on a wide kernel's time with groups, and the share of a dead third warpgroup's that is saved.
        grouped_step = 1.21,
        third_warpgroup_saving = 0.809,
        multicast_set_up = 0.603,
        split_set_up = 0.142,
        split_per_kb = 0.054,
        /// Added for a kernel without a specialised variant.
        general_split = 0.543,
        mailbox_overlay = 0.267,
        /// A group's tiles drift apart, so what they share comes from L2 or memory again. At the power limit, which only
        /// long runs reach, that costs clock rate.
        group_power_per_mb = 0.016,
        /// Clusters of odd size oversubscribe SMs in some runs and not in others, which moves a short product's time by 10%.
        /// This factor on their chance shows only in the mean of many runs.
        odd_cluster_factor = 2.0,
    }
}
