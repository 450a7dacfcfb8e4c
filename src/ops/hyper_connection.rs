//! One boundary between layers, in a model whose residual is four streams.

use super::casts::Quantize;
use super::checks::{check_shape, matrix, shaped};
use super::declare::operation;
use super::prenorm::PrenormGemm;
use super::steps::{Operation, Steps};
use crate::spec::params::streams::{MIXES, MixSettings, STREAMS};
use crate::steps::Work;
use crate::steps::streams::{CollapseStreams, MixStreams};
use crate::steps::view::{FLOAT_TYPES, View};
use crate::types::{DType, Operand, Result, Tensor, invalid, unsupported};

const MOST_ITERATIONS: u32 = 1000;
/// Of the thin product's K, for up to 64 tokens. With its clusters, they fill a card.
const MOST_SPLITS: i64 = 16;

operation! {
    /// A manifold-constrained hyper-connection, as in DeepSeek V4. For each token:
    /// 1. R[j] = post_mix[j] * x + the sum over i of comb_mix[i][j] * residual[i] is the new residual.
    /// 2. Its products with `weights`, which are rounded to TF32, are divided by sqrt(mean(R^2) + norm_epsilon). These 4, 4
    ///    and 16 values are multiplied by the three `mix_scales`, and get `mix_biases`.
    /// 3. The new pre mix is the sigmoid of the first, plus pre_epsilon, and the new post mix that of the next, times
    ///    post_scale. The new comb mix is a softmax over each row, plus sinkhorn_epsilon. Its columns, and in each further
    ///    iteration its rows and then its columns, are divided by their sums plus sinkhorn_epsilon.
    /// 4. v is the sum of the new streams by the pre mix, in FG_BF16, and y = v * y_scale * norm_weights / sqrt(mean(v^2) +
    ///    y_epsilon).
    ///
    /// The residual and each mix may be exactly its new one. On a GPU it needs workspace.
    HyperConnection, first_size = 1400 {
        /// `[T, H]`, FG_BF16: the last layer's output.
        pub x: Tensor,
        /// `[T, 4, H]`, FG_BF16.
        pub residual: Tensor => MayBeOutput,
        /// `[T, 4]`, FG_F32.
        pub post_mix: Tensor => MayBeOutput,
        /// `[T, 4, 4]`, FG_F32.
        pub comb_mix: Tensor => MayBeOutput,
        /// `[24, 4H]`, FG_F32.
        pub weights: Tensor,
        /// `[3]`.
        pub mix_scales: Tensor,
        /// `[24]`.
        pub mix_biases: Tensor,
        /// `[H]`.
        pub norm_weights: Tensor,
        /// An output, as `residual`. A token's streams follow each other without gaps.
        pub new_residual: Tensor => Output,
        /// An output, as `post_mix`.
        pub new_post_mix: Tensor => Output,
        /// An output, as `comb_mix`.
        pub new_comb_mix: Tensor => Output,
        /// Optional, as `post_mix`. It takes the place of the new pre mix in v.
        pub pre_mix: Option<Tensor> = None => MayBeOutput,
        /// Optional, an output, as `post_mix`.
        pub new_pre_mix: Option<Tensor> = None => Output,
        /// An output, as `x`. It is optional with `quantized`.
        pub y: Option<Tensor> = None => Output,
        /// Optional: y as fg_quantize writes it.
        pub quantized: Option<Operand> = None => Output,
        /// This and the other epsilons are finite, and 0 or more.
        pub norm_epsilon: f32 = 1e-6,
        /// See step 3.
        pub pre_epsilon: f32 = 1e-6,
        /// See step 3; DeepSeek V4 has 2.
        pub post_scale: f32 = 2.0,
        /// See step 3.
        pub sinkhorn_epsilon: f32 = 1e-6,
        /// From 1 to 1000.
        pub sinkhorn_iterations: u32 = 20,
        /// See step 4.
        pub y_epsilon: f32 = 1e-6,
        /// It is not 0.
        pub y_scale: f32 = 1.0,
        /// For `quantized`, as for fg_quantize.
        pub least_magnitude: f32 = 0.0,
    }
}

impl Operation for HyperConnection<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let ([_, tokens, width], streams) = (matrix("x", &self.x, &[DType::BF16])?.extents, i64::from(STREAMS));
        if width == 0 || self.y.is_none() && self.quantized.is_none() {
            return Err(invalid!(
                "x has shape {:?}, but H must be above 0, and y or quantized must be given",
                self.x.shape()
            ));
        }
        let by_token = |name, tensor: &Tensor, dtype, length, meaning| {
            check_shape(name, tensor, &[tokens, length], meaning).and_then(|()| View::vectors(name, tensor, &[dtype]))
        };
        let shares = |name, tensor: &Tensor| by_token(name, tensor, DType::F32, streams, "[T, 4]");
        let pairs = |name, tensor| shaped(name, tensor, &[DType::F32], &[tokens, streams, streams], "[T, 4, 4]");
        let residual = |name, tensor| shaped(name, tensor, &[DType::BF16], &[tokens, streams, width], "[T, 4, H]");
        let mix = MixStreams {
            x: by_token("x", &self.x, DType::BF16, width, "[T, H]")?,
            residual: residual("residual", &self.residual)?,
            post_mix: shares("post_mix", &self.post_mix)?,
            comb_mix: pairs("comb_mix", &self.comb_mix)?,
            new_residual: residual("new_residual", &self.new_residual)?,
        };
        let product = self.thin_product(tokens, width, steps)?;
        let y = self.y.unwrap_or_else(|| steps.scratch.tensor(DType::BF16, &[tokens, width]));
        let collapse = CollapseStreams {
            products: View::matrices("workspace", &product.d, &[DType::F32])?,
            squares: View::vectors("workspace", &product.square_sums, &[DType::F32])?,
            residual: mix.new_residual,
            mix_scales: shaped("mix_scales", &self.mix_scales, FLOAT_TYPES, &[3], "one for each kind of mix")?,
            mix_biases: shaped("mix_biases", &self.mix_biases, FLOAT_TYPES, &[MIXES.into()], "one for each mix")?,
            norm_weights: shaped("norm_weights", &self.norm_weights, FLOAT_TYPES, &[width], "[H]")?,
            pre_mix: self.pre_mix.map(|mix| shares("pre_mix", &mix)).transpose()?,
            new_pre_mix: self.new_pre_mix.map(|mix| shares("new_pre_mix", &mix)).transpose()?,
            new_post_mix: shares("new_post_mix", &self.new_post_mix)?,
            new_comb_mix: pairs("new_comb_mix", &self.new_comb_mix)?,
            y: by_token("y", &y, DType::BF16, width, "[T, H]")?,
            settings: self.settings()?,
        };
        steps.overlap_launches();
        steps.push(Work::MixStreams(mix))?;
        product.lower(steps)?;
        steps.push(Work::CollapseStreams(collapse))?;
        self.quantized.map_or(Ok(()), |output| {
            Quantize { least_magnitude: self.least_magnitude, ..Quantize::new(y, output) }.lower(steps)
        })
    }
}

impl HyperConnection<'_> {
    fn thin_product(&self, tokens: i64, width: i64, steps: &mut Steps) -> Result<PrenormGemm<'_>> {
        let ([token_stride, stream_stride, column_stride, _], k) =
            (self.new_residual.strides, i64::from(STREAMS) * width);
        if tokens > 0 && width > 1 && stream_stride != width * column_stride {
            let strides = self.new_residual.strides();
            return Err(unsupported!("new_residual has strides {strides:?}, but the second must be H times the third"));
        }
        let strides = [token_stride, if width > 1 { column_stride } else { stream_stride }, 0, 0];
        let rows = Tensor { rank: 2, shape: [tokens, k, 0, 0], strides, ..self.new_residual };
        shaped("weights", &self.weights, &[DType::F32], &[MIXES.into(), k], "[24, 4H]")?;
        let may_split = steps.planner.is_some() && self.options.may_split_k();
        let splits = if may_split { (MOST_SPLITS / (1 + tokens / 64)).min(k / 1024).max(1) } else { 1 };
        let [products, squares] = [&[splits, tokens, MIXES.into()][..], &[splits, tokens]]
            .map(|shape| steps.scratch.tensor(DType::F32, shape));
        Ok(PrenormGemm::new(rows, self.weights, products, squares))
    }

    fn settings(&self) -> Result<MixSettings> {
        let Self {
            norm_epsilon,
            pre_epsilon,
            post_scale,
            sinkhorn_epsilon,
            sinkhorn_iterations,
            y_epsilon,
            y_scale,
            ..
        } = *self;
        let epsilons = [norm_epsilon, pre_epsilon, sinkhorn_epsilon, y_epsilon];
        if !epsilons.iter().all(|epsilon| (0.0..f32::INFINITY).contains(epsilon)) {
            return Err(invalid!("the epsilons are {epsilons:?}, but must be finite, and 0 or more"));
        }
        if ![post_scale, y_scale].iter().all(|scale| scale.is_finite() && *scale != 0.0) {
            return Err(invalid!(
                "post_scale is {post_scale} and y_scale {y_scale}, but they must be finite, and not 0"
            ));
        }
        if !(1..=MOST_ITERATIONS).contains(&sinkhorn_iterations) {
            return Err(invalid!(
                "sinkhorn_iterations is {sinkhorn_iterations}, but must be from 1 to {MOST_ITERATIONS}"
            ));
        }
        Ok(MixSettings {
            norm_epsilon,
            pre_epsilon,
            post_scale,
            sinkhorn_epsilon,
            sinkhorn_iterations,
            y_epsilon,
            y_scale,
        })
    }
}
