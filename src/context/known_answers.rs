//! No card has run the block-scaled instruction for us, so each that is to use it first shows that it works as we assume.

use super::arena::Arena;
use super::backend::Context;
use crate::ops::Operation;
use crate::ops::arguments::Gemm;
use crate::types::DType::{self, E2M1, E4M3, F32, UE8M0X4};
use crate::types::Options;

/// Its kernel, the type of its weights, and the type and the width of the scales of the tokens and then of the weights.
type Form = (&'static str, DType, [(DType, u32); 2]);

/// Every way in which the instruction gets its scales. The first also adds up across a cluster, where the card has those.
const FORMS: [Form; 4] = [
    ("sm120_16x64_scales1x128,split=2", E4M3, [(F32, 128); 2]),
    ("sm120_16x64_scales1x32,split=1", E4M3, [(UE8M0X4, 32); 2]),
    ("sm120_16x64_fp4,split=1", E2M1, [(F32, 128), (UE8M0X4, 32)]),
    ("sm120_16x64_fp4x32,split=1", E2M1, [(UE8M0X4, 32); 2]),
];

impl Context {
    /// It says what was wrong.
    pub(super) fn check_known_answers(&self) -> Result<(), String> {
        let has_pairs = self.planner().is_some_and(|planner| planner.gpu.clusters[2] > 0);
        for (kernel, weights, scales) in FORMS {
            let product = |arena: &mut Arena| -> Box<dyn Operation> {
                let [a, b] = [(E4M3, 16, scales[0]), (weights, 64, scales[1])]
                    .map(|(dtype, rows, (scales, block_k))| arena.operand(dtype, [rows, 256], scales, [1, block_k]));
                Box::new(Gemm::new(a, b, arena.output(F32, [16, 64])))
            };
            let kernel = if has_pairs { kernel } else { kernel.trim_end_matches(",split=2") };
            match self
                .trial(&product, Options { kernel: Some(kernel), ..Options::default() }, 1)
                .map_err(|error| error.to_string())?
                .error
            {
                0.0 => {}
                error => return Err(format!("{kernel} is off by {error:.1e} on a known answer")),
            }
        }
        Ok(())
    }
}
