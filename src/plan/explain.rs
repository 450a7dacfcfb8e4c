//! A plan in words.

use super::{Cluster, Plan, Request};
use crate::catalog::kernel::Family;
use crate::catalog::params::StoreKind;
use crate::problem::Fusion;

pub(crate) fn describe(plan: &Plan, request: &Request) -> String {
    let (kernel, shape) = (plan.kernel(), &request.shape);
    let tiles =
        (f64::from(shape.matrices()) * shape.row_tiles(kernel.rows) * f64::from(shape.n.div_ceil(kernel.columns)))
            .round();
    let mut lines = vec![format!("Tiles of {}x{}: {tiles}, on {} blocks.", kernel.rows, kernel.columns, plan.blocks)];
    if let Some(grouping) = shape.grouping {
        lines.push(format!(
            "That is for {} groups of about {} rows; the device counts the real ones.",
            grouping.groups, grouping.expected_rows
        ));
    }
    lines.push(format!("Each block has {} stages in {} bytes of shared memory.", plan.stages, plan.shared.bytes));
    if shape.fusion == Fusion::Quantiser {
        let verb = if kernel.rounds_tokens() { "rounds" } else { "quantises" };
        lines.push(format!("The kernel {verb} a as it loads it."));
    }
    if kernel.k_warps() > 1 {
        lines.push(format!("Its warps split K {} ways, and add up in shared memory.", kernel.k_warps()));
    }
    match plan.cluster {
        Cluster::Alone => {}
        Cluster::ShareWeights => lines.push("Pairs of blocks share their loads of the weights.".to_owned()),
        Cluster::ShareTokens => lines.push("Pairs of blocks share their loads of the tokens.".to_owned()),
        Cluster::ShareEither => lines.push("Pairs of blocks share the loads they have in common.".to_owned()),
        Cluster::Split(splits) => {
            lines.push(format!("Clusters of {splits} blocks split K, and add up in shared memory."))
        }
    }
    if kernel.family == Family::Wide && plan.store_kind(shape) != StoreKind::Overlapped && plan.cluster.splits() == 1 {
        lines.push(
            "Stores do not overlap the math: that takes 16-bit output in 16-byte aligned rows, and no C, bias or signal."
                .to_owned(),
        );
    }
    lines.join("\n")
}
