//! The structs that every operation nests. They can never grow, so they carry reserved words.

use std::ffi::{c_char, c_void};

use super::versioned::{Versioned, check_reserved, optional_text, read};
use crate::types::{
    ActivationKind, DType, MAX_RANK, Operand, Options, Packing, Result, Router, Scoring, Swiglu, Tensor, Workspace,
    invalid, unsupported,
};

/// Elements lie where the strides say.
pub const FG_PACKING_PLAIN: u32 = 0;
/// For E4M3 in fg_k_grouped_gemm: a group that starts at column k is a row-major matrix of its own, rows * k elements
/// in. The tensor states the whole, [rows, K], with the strides {K, 1}.
pub const FG_PACKING_BY_GROUPS: u32 = 1;
/// FG_E2M1 as fg_repack_fp4 writes it, in version 1 of that format, which every later release will read. The shape, the
/// strides and the scales are those of plain weights, and 32 divides K. Each 32 values are four little-endian words.
/// Word c has the magnitudes of values 4c + b and 16 + 4c + b in the low three bits of nibbles b and 4 + b, and their
/// signs in bits 8b + 7 and 8b + 3, for b from 0 to 3.
pub const FG_PACKING_FP4_V1: u32 = 2;
/// As FG_PACKING_PLAIN, and says to fg_k_grouped_gemm that the scales' blocks are counted from column 0.
pub const FG_PACKING_SCALES_ON_GRID: u32 = 3;
/// As FG_PACKING_PLAIN, and says to fg_k_grouped_gemm that each group starts a column of scales.
pub const FG_PACKING_SCALES_BY_GROUPS: u32 = 4;
/// As FG_PACKING_PLAIN, but each zero point is stored as one less, as in GPTQ's first format.
pub const FG_PACKING_GPTQ: u32 = 5;
/// FG_U4X8 whose words hold eight rows, in the order 0, 2, 4, 6, 1, 3, 5, 7, as AWQ has them. The data is [N / 8, K].
pub const FG_PACKING_AWQ: u32 = 6;
/// What fg_repack makes of FG_PACKING_AWQ, in version 1 of that format: plain data, and zero points that keep AWQ's order.
pub const FG_PACKING_AWQ_V1: u32 = 7;

/// A side of a scale block that has all the rows, or all of K.
pub const FG_WHOLE: u32 = 4294967295;
const _: () = assert!(FG_WHOLE == Operand::WHOLE);

/// The layout is [M]: the group of each row. A row whose id is no group's, such as -1, is dead. Any order gives the
/// right result, but each run of equal ids takes its own tiles.
pub const FG_LAYOUT_IDS: u32 = 1;
/// The layout is [G]: the row where each group ends. A group starts at the furthest end before it, rounded up to the
/// alignment; the first starts at 0.
pub const FG_LAYOUT_ENDS: u32 = 2;
/// The layout is [G + 1]: group g has the rows from the furthest of offsets 0 to g, up to offset g + 1.
pub const FG_LAYOUT_OFFSETS: u32 = 3;
/// The layout is [G]: the size of each group. They follow each other from 0, and a size below 0 counts as 0.
pub const FG_LAYOUT_SIZES: u32 = 4;

/// Launch with programmatic stream serialisation: the kernel sets up while the one before it still runs, and waits
/// for that one's results before it uses any input. It changes nothing before Hopper, on the portable16 path, or
/// with a driver older than CUDA 12.3.
pub const FG_DEPENDENT_LAUNCH: u32 = 1;
/// A row's bits do not depend on M, on the other rows or on the SM budget, among calls whose query gives the same
/// `path`. For a row-major A, the path does not depend on M either. K is never split, which costs speed where M and N
/// are both small.
pub const FG_BATCH_INVARIANT: u32 = 2;
/// No kernel that may still be running writes b.data, so a dependent launch starts reading it early. It is ignored
/// where B has 1x128 scales, is grouped, is summed over batches or goes through workspace.
pub const FG_CONSTANT_WEIGHTS: u32 = 4;
/// Do not ask the driver whose memory each pointer is, or how far it reaches. A wrong pointer then faults.
pub const FG_TRUST_POINTERS: u32 = 8;
/// K is never split. That is one part of FG_BATCH_INVARIANT, and changes no other choice of kernel.
pub const FG_UNSPLIT_K: u32 = 16;

/// Describes memory that the caller owns. Extents and strides count logical elements, whatever their size; elements
/// smaller than a byte fill it from the low bits up, and rows start on whole bytes. A packing may give the strides
/// another meaning.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_tensor {
    /// The element at index 0 of every axis, aligned to its own size. It may be NULL if an extent is 0.
    pub data: *const c_void,
    /// FG_F32, FG_BF16 and so on.
    pub dtype: u32,
    /// The axes in use, up to 4. 0, with `data` NULL, means that the tensor is absent.
    pub rank: u32,
    /// Each at most 2^30.
    pub shape: [i64; 4],
    /// Any sign. 0 repeats an input along that axis; it does not mean "packed".
    pub strides: [i64; 4],
}

/// What few weights have. Only the CPU context reads it.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_operand_extension {
    /// sizeof(fg_operand_extension).
    pub struct_size: u64,
    /// Optional, for FG_U4X8 or FG_U8X4 and in that type: [ceil(rows / codes in a word), ceil(K / block_k)], after the
    /// data's batch axis. Each word holds those of neighbouring rows.
    pub zero_points: fg_tensor,
    /// Optional, [1] or [rows], after an optional batch axis: a second factor of each scale, as NVFP4 has.
    pub global_scales: fg_tensor,
}

impl Versioned for fg_operand_extension {
    const FIRST_SIZE: usize = 168;
}

/// Data and its scales. A value is its element of `data` times its block's element of `scales`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_operand {
    /// [rows, K], after an optional batch axis.
    pub data: fg_tensor,
    /// [ceil(rows / block_rows), ceil(K / block_k)], after the same batch axis, in any strides.
    /// FG_F32, FG_BF16, FG_F16, FG_UE8M0 or FG_UE8M0X4, or FG_E4M3 for NVFP4. Absent for 16-bit data and for GGUF.
    pub scales: fg_tensor,
    /// Products take 1 or block_k. 0 is the default: block_k for an FG_E4M3 B of a product not grouped along K, and
    /// otherwise 1.
    pub block_rows: u32,
    /// Products take 32 or 128, the same for A and B. 0 is the default, 128. FG_E2M1 has 32 by default, and
    /// in B always, whatever A has; with FG_E4M3 scales it has 16. On the CPU context, either side of any other type's
    /// block may also be FG_WHOLE or a multiple of 32.
    pub block_k: u32,
    /// An FG_PACKING_ constant.
    pub packing: u32,
    /// Must be 0.
    pub reserved: [u32; 3],
    /// NULL, or more of the operand. It is read during the call alone.
    pub extension: *const fg_operand_extension,
}

/// Settings that travel with a call.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_options {
    /// FG_DEPENDENT_LAUNCH, FG_BATCH_INVARIANT, FG_CONSTANT_WEIGHTS, FG_TRUST_POINTERS and FG_UNSPLIT_K, joined with |.
    pub flags: u32,
    /// The most SMs to occupy; 0 for all.
    pub sm_budget: u32,
    /// NULL, or a kernel to force: a name from fg_kernel_name, or fg_plan_info.kernel. For tests and tuning; the
    /// catalogue changes between versions.
    pub kernel: *const c_char,
    /// Scratch memory on the context's device, of the size that the operation's query gives, aligned to 16 bytes.
    /// It needs no set-up, and is in use until the call's work is done.
    pub workspace: *mut c_void,
    /// The size of `workspace`. UINT64_MAX with a NULL workspace gives FG_WORKSPACE_ERROR wherever some would help.
    pub workspace_bytes: u64,
    /// Must be 0.
    pub reserved: [u32; 8],
}

/// m * sigmoid(alpha * m) * (c + beta), where m = min(gate, limit) and c is up clamped to [-limit, limit].
pub const FG_ACTIVATION_SILU: u32 = 0;
/// min(gate * sigmoid(alpha * gate), limit) * (c + beta), as in Step's models.
pub const FG_ACTIVATION_SILU_THEN_CLAMP: u32 = 1;
/// gelu(m) * (c + beta). It has no alpha.
pub const FG_ACTIVATION_GELU: u32 = 2;
/// The same with GELU's tanh form.
pub const FG_ACTIVATION_GELU_TANH: u32 = 3;
/// alpha * tanh(gate / alpha) * sigmoid(gate) * beta * tanh(up / beta), as in Kimi K3. With a beta of 0, up stays as it
/// is. It has no limit.
pub const FG_ACTIVATION_SITU: u32 = 4;
/// max(up, 0)^2. It has no gate and no settings, so wherever a shape has 2I, it has I.
pub const FG_ACTIVATION_RELU2: u32 = 5;

/// An activation, and where its gate and up values lie. All zeros give silu(gate) * up. For gpt-oss it is
/// {1, 7, 1.702, 1}.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_swiglu {
    /// Gate and up rows take turns in runs of this many, gate first. With 0, all gate rows come first.
    pub interleave: u32,
    /// 0 for none.
    pub limit: f32,
    /// 0 counts as 1.
    pub alpha: f32,
    /// Added to up.
    pub beta: f32,
    /// An FG_ACTIVATION_ constant, which says what those numbers mean.
    pub kind: u32,
    /// Must be 0.
    pub reserved: [u32; 3],
}

/// Over all the experts.
pub const FG_SCORING_SOFTMAX: u32 = 0;
/// Of each logit.
pub const FG_SCORING_SIGMOID: u32 = 1;
/// sqrt(log(1 + exp(logit))), as in DeepSeek V4.
pub const FG_SCORING_SQRT_SOFTPLUS: u32 = 2;

/// Chooses each token's experts: those with the highest scores, best first, and of equals the lower id. NaN is highest.
/// It works in FP32, on up to 1024 experts and 32 choices. All zeros mean that there is no router.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_router {
    /// [E, H], FG_BF16 or FG_F16. The logits are the product of the tokens, as fg_linear takes them, with these.
    pub weights: fg_tensor,
    /// Optional, [E]: added to that product.
    pub bias: fg_tensor,
    /// [T, E], in place of those two.
    pub logits: fg_tensor,
    /// Optional, [E] or [T, E]: added to the scores for choosing, and not for weighing.
    pub correction_bias: fg_tensor,
    /// Optional, [T] of FG_BOOL: the tokens that get ids of -1 and weights of 0, and so cost no expert's time.
    pub is_padding: fg_tensor,
    /// An FG_SCORING_ constant.
    pub scoring: u32,
    /// Up to 32 equal runs of experts, or 0.
    pub groups: u32,
    /// A token chooses only within so many of them. A group counts as its best expert, or with a correction bias as the
    /// sum of its best two.
    pub top_groups: u32,
    /// The weights are the chosen scores. If this is set, they are divided by their sum plus 1e-20.
    pub renormalize: u32,
    /// Multiplies the weights last. 0 counts as 1.
    pub scale: f32,
    /// Must be 0.
    pub reserved: [u32; 11],
}

const ACTIVATIONS: &[(u32, ActivationKind)] = &[
    (FG_ACTIVATION_SILU, ActivationKind::Silu),
    (FG_ACTIVATION_SILU_THEN_CLAMP, ActivationKind::SiluThenClamp),
    (FG_ACTIVATION_GELU, ActivationKind::Gelu),
    (FG_ACTIVATION_GELU_TANH, ActivationKind::GeluTanh),
    (FG_ACTIVATION_SITU, ActivationKind::Situ),
    (FG_ACTIVATION_RELU2, ActivationKind::Relu2),
];
const SCORINGS: &[(u32, Scoring)] = &[
    (FG_SCORING_SOFTMAX, Scoring::Softmax),
    (FG_SCORING_SIGMOID, Scoring::Sigmoid),
    (FG_SCORING_SQRT_SOFTPLUS, Scoring::SqrtSoftplus),
];

fn named<T: Copy>(name: &str, constant: u32, known: &[(u32, T)]) -> Result<T> {
    let unknown = || unsupported!("{name} is {constant}, which this version does not know");
    known.iter().find(|each| each.0 == constant).map(|each| each.1).ok_or_else(unknown)
}

fn or_default(stated: f32, default: f32) -> f32 {
    if stated == 0.0 { default } else { stated }
}

impl fg_swiglu {
    pub(super) fn convert(&self) -> Result<Swiglu> {
        check_reserved("activation", &self.reserved)?;
        let kind = named("activation.kind", self.kind, ACTIVATIONS)?;
        let (limit, alpha) = (or_default(self.limit, f32::INFINITY), or_default(self.alpha, 1.0));
        Ok(Swiglu { kind, interleave: self.interleave, limit, alpha, beta: self.beta })
    }
}

impl fg_router {
    pub(super) fn convert(&self) -> Result<Option<Router>> {
        check_reserved("router", &self.reserved)?;
        let Self { scoring, groups, top_groups, renormalize, scale, .. } = *self;
        let mut router = Router {
            weights: self.weights.optional("router.weights")?,
            bias: self.bias.optional("router.bias")?,
            logits: self.logits.optional("router.logits")?,
            correction_bias: self.correction_bias.optional("router.correction_bias")?,
            is_padding: self.is_padding.optional("router.is_padding")?,
            scoring: named("router.scoring", scoring, SCORINGS)?,
            groups,
            top_groups,
            renormalize: renormalize != 0,
            scale: or_default(scale, 1.0),
        };
        let has_settings = scoring | groups | top_groups | renormalize | scale.to_bits() != 0;
        Ok((has_settings || router.tensors().iter().any(|(_, tensor)| tensor.is_some())).then_some(router))
    }
}

impl fg_tensor {
    pub(super) fn optional(&self, name: &str) -> Result<Option<Tensor>> {
        let rank = match self.rank as usize {
            0 if self.data.is_null() => return Ok(None),
            0 => return Err(invalid!("{name} has data but rank 0, which means absent")),
            rank @ ..=MAX_RANK => rank,
            rank => return Err(invalid!("{name} has rank {rank}, but the most is {MAX_RANK}")),
        };
        let dtype =
            DType::ALL.iter().copied().find(|dtype| dtype.row().code == self.dtype).ok_or_else(|| {
                match self.dtype {
                    0 => invalid!("{name} has dtype 0, which is no element type"),
                    other => unsupported!("{name} has dtype {other}, which this version does not know"),
                }
            })?;
        Ok(Some(Tensor {
            address: self.data.expose_provenance(),
            dtype,
            rank,
            shape: self.shape,
            strides: self.strides,
        }))
    }

    pub(super) fn required(&self, name: &str) -> Result<Tensor> {
        self.optional(name)?.ok_or_else(|| invalid!("{name} is absent (rank 0), but is required"))
    }
}

impl fg_operand {
    pub(super) unsafe fn convert(&self, name: &str, parts: [&str; 4]) -> Result<Operand> {
        check_reserved(name, &self.reserved)?;
        let packing = match self.packing {
            FG_PACKING_PLAIN => Packing::Plain,
            FG_PACKING_BY_GROUPS => Packing::ByGroups,
            FG_PACKING_FP4_V1 => Packing::Fp4V1,
            FG_PACKING_SCALES_ON_GRID => Packing::ScalesOnGrid,
            FG_PACKING_SCALES_BY_GROUPS => Packing::ScalesByGroups,
            FG_PACKING_GPTQ => Packing::Gptq,
            FG_PACKING_AWQ => Packing::Awq,
            FG_PACKING_AWQ_V1 => Packing::AwqV1,
            other => return Err(unsupported!("{name}.packing is {other}, which this version does not know")),
        };
        let (data, scales) = (self.data.required(parts[0])?, self.scales.optional(parts[1])?);
        let plain =
            Operand { scales, block_rows: self.block_rows, block_k: self.block_k, packing, ..Operand::unscaled(data) };
        if self.extension.is_null() {
            return Ok(plain);
        }
        // SAFETY: the caller's duty.
        let more = unsafe { read(&format!("{name}.extension"), self.extension)? };
        Ok(Operand {
            zero_points: more.zero_points.optional(parts[2])?,
            global_scales: more.global_scales.optional(parts[3])?,
            ..plain
        })
    }
}

impl fg_options {
    pub(crate) unsafe fn convert<'a>(&self) -> Result<Options<'a>> {
        check_reserved("options", &self.reserved)?;
        let unknown = self.flags
            & !(FG_DEPENDENT_LAUNCH | FG_BATCH_INVARIANT | FG_CONSTANT_WEIGHTS | FG_TRUST_POINTERS | FG_UNSPLIT_K);
        if unknown != 0 {
            return Err(unsupported!("options.flags has the bits {unknown:#x}, which this version does not know"));
        }
        let has = |flag: u32| self.flags & flag != 0;
        Ok(Options {
            dependent_launch: has(FG_DEPENDENT_LAUNCH),
            batch_invariant: has(FG_BATCH_INVARIANT),
            constant_weights: has(FG_CONSTANT_WEIGHTS),
            trust_pointers: has(FG_TRUST_POINTERS),
            unsplit_k: has(FG_UNSPLIT_K),
            sm_budget: self.sm_budget,
            largest_cluster: None,
            workspace: Workspace::new(self.workspace, self.workspace_bytes),
            // SAFETY: the caller's duty.
            kernel: unsafe { optional_text("options.kernel", self.kernel)? },
        })
    }
}
