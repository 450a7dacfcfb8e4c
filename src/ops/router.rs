//! The router: as an operation, and as the first steps of a layer.

use super::checks::{check_rank, matrix, shaped};
use super::declare::operation;
use super::moe_stages::choices;
use super::product::Tensors;
use super::steps::{Operation, Steps};
use super::tokens::Quantizer;
use crate::steps::Work;
use crate::steps::cast::Cast;
use crate::steps::operand::{ScaledView, Side};
use crate::steps::product::Product;
use crate::steps::router::{Choose, MOST_CHOICES, MOST_EXPERTS};
use crate::steps::view::FLOAT_TYPES;
use crate::types::{DType, Indices, Operand, Result, Router, Tensor, invalid, unsupported};

const WEIGHTS: Side = Side { tensors: ["router.weights"; 4], rows: "E", is_weights: true };

operation! {
    /// Writes each token's experts and what they count for. With the router's weights, on a GPU it needs workspace.
    ChooseExperts, first_size = 776 {
        /// It says how.
        pub router: Router,
        /// An output, `[T, top_k]` of FG_I32 or FG_I64.
        pub ids: Indices => Output,
        /// An output, `[T, top_k]`.
        pub weights: Tensor => Output,
        /// `[T, H]`, unless the router has logits.
        pub tokens: Option<Tensor> = None,
    }
}

/// The validated steps.
#[derive(Clone, Copy)]
pub(super) struct Routing {
    /// Of the logits, after any rounding of the tokens.
    pub product: Option<(Option<Cast>, Product)>,
    pub choose: Choose,
}

impl Operation for ChooseExperts<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let routing = Routing::new(&self.router, self.tokens, &self.ids, &self.weights, steps)?;
        steps.overlap_launches();
        routing.lower(steps)
    }
}

impl Routing {
    pub fn new(
        router: &Router,
        tokens: Option<Tensor>,
        ids: &Tensor,
        weights: &Tensor,
        steps: &mut Steps,
    ) -> Result<Self> {
        let (ids, weights) = (choices(ids)?, shaped("weights", weights, FLOAT_TYPES, ids.shape(), "[T, top_k]")?);
        let [_, count, top_k] = ids.extents;
        let (logits, product) = match (router.weights, router.logits) {
            (Some(matrix), None) => {
                let (cast, product) = logits_of(tokens, count, matrix, router.bias, steps)?;
                (product.epilogue.d, Some((cast, product)))
            }
            (None, Some(logits)) if router.bias.is_none() => {
                let experts = matrix("router.logits", &logits, FLOAT_TYPES)?.extents[2];
                (shaped("router.logits", &logits, FLOAT_TYPES, &[count, experts], "[T, E]")?, None)
            }
            _ => return Err(invalid!("router must have either weights, with any bias, or logits")),
        };
        let (Router { scoring, renormalize, scale, .. }, experts) = (*router, logits.extents[2]);
        let correction_bias = router.correction_bias.map(|bias| {
            let shape = &[count, experts][usize::from(bias.rank == 1)..];
            shaped("router.correction_bias", &bias, FLOAT_TYPES, shape, "[E] or [T, E]")
        });
        let is_padding = router
            .is_padding
            .map(|flags| shaped("router.is_padding", &flags, &[DType::Bool], &[count], "[T]"))
            .transpose()?;
        if !scale.is_finite() {
            return Err(invalid!("router.scale is {scale}, but must be finite"));
        }
        let (correction_bias, [groups, top_groups]) =
            (correction_bias.transpose()?, groups_of(router, experts, top_k)?);
        Ok(Self {
            product,
            choose: Choose {
                logits,
                correction_bias,
                is_padding,
                scoring,
                groups,
                top_groups,
                renormalize,
                scale,
                ids,
                weights,
            },
        })
    }

    pub fn lower(&self, steps: &mut Steps) -> Result<()> {
        if let Some((cast, product)) = self.product.filter(|_| !self.choose.ids.is_empty()) {
            cast.map_or(Ok(()), |cast| steps.push(Work::Cast(cast)))?;
            steps.push(Work::Product(product))?;
        }
        steps.push(Work::Choose(self.choose))
    }
}

fn logits_of(
    tokens: Option<Tensor>,
    count: i64,
    weights: Tensor,
    bias: Option<Tensor>,
    steps: &mut Steps,
) -> Result<(Option<Cast>, Product)> {
    check_rank(WEIGHTS.data(), &weights, 2)?;
    if !matches!(weights.dtype, DType::BF16 | DType::F16) {
        return Err(unsupported!(
            "router.weights has type {}, but must be BF16 or F16; for others, give router.logits",
            weights.dtype
        ));
    }
    let b = ScaledView::new(&WEIGHTS, &Operand::unscaled(weights), false)?;
    let tokens =
        tokens.ok_or_else(|| invalid!("router.weights is given, but that needs tokens that are not quantised"))?;
    let [_, experts, model_width] = b.data.extents;
    shaped("tokens", &tokens, FLOAT_TYPES, &[count, model_width], "[T, H], as router.weights is [E, H]")?;
    bias.map(|bias| shaped("router.bias", &bias, FLOAT_TYPES, &[experts], "[E]")).transpose()?;
    let (a, cast) = Quantizer::default().tokens("tokens", tokens, &b, &mut steps.scratch)?;
    let logits = steps.scratch.tensor(DType::F32, &[count, experts]);
    Ok((cast, Tensors { bias, ..Tensors::new(a, Operand::unscaled(weights), logits) }.product(&steps.options, false)?))
}

/// All of them, and those that a token takes. Without any, the experts are one group.
fn groups_of(&Router { groups, top_groups, .. }: &Router, experts: i64, top_k: i64) -> Result<[u32; 2]> {
    let is_ungrouped = groups <= 1 && top_groups <= 1;
    let [groups, top_groups] = if is_ungrouped { [1; 2] } else { [groups, top_groups] }.map(i64::from);
    if !(1..=groups).contains(&top_groups) || experts % groups != 0 {
        return Err(invalid!(
            "router has {groups} groups and {top_groups} top_groups, but the first must divide E = {experts}, and the second be from 1 to it"
        ));
    }
    if top_k > experts / groups * top_groups {
        return Err(invalid!(
            "ids has {top_k} choices for each token, but the router has only {} experts to choose from",
            experts / groups * top_groups
        ));
    }
    let places = experts / groups * (groups as u64).next_power_of_two() as i64;
    if top_k.max(groups) > MOST_CHOICES.into() || places > MOST_EXPERTS.into() {
        return Err(unsupported!(
            "router has {experts} experts in {groups} groups and {top_k} choices, but takes up to {MOST_CHOICES} groups and \
             choices, and {MOST_EXPERTS} experts once the groups are rounded up to a power of two"
        ));
    }
    Ok([groups as u32, top_groups as u32])
}
