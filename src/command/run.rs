//! Computes, checks and times one product, or one layer.

use std::fmt::Display;
use std::hint::black_box;
use std::io::Write;

use half::bf16;

use super::layer::Layer;
use super::product::{Inputs, Random, Size};
use super::target::{Buffer, HOST_COPIES, Result, Target};
use crate::context::Context;
use crate::context::arena::{ALIGNMENT, Arena};
use crate::context::trial::LARGEST_ERROR;
use crate::types::{Options, Workspace};

/// More than any L2 holds.
const ROTATED_BYTES: usize = 200_000_000;
const CHECKED_OUTPUTS: usize = 4096;

/// Of the CPU context, whose tiles are 32 on each side: a few minutes on two cores.
const MOST_MULTIPLICATIONS_LOG2: i32 = 39;

/// Refuses at once what would end in an abort or a long wait. The multiplications are the CPU's.
fn check_limits(size: &dyn Display, multiplications: f64, bytes: usize, free: usize) -> Result<()> {
    if bytes > free {
        return Err(format!(
            "{size} needs {:.1} GB, but there is room for {:.1} GB",
            bytes as f64 / 1e9,
            free as f64 / 1e9
        )
        .into());
    }
    if multiplications > 2f64.powi(MOST_MULTIPLICATIONS_LOG2) {
        let limit = format!("on the CPU, the limit is 2^{MOST_MULTIPLICATIONS_LOG2} multiplications");
        return Err(format!("{size} would take too long: {limit}").into());
    }
    // Without `black_box`, the compiler drops an allocation that nothing uses.
    if black_box(&mut Vec::<u8>::new()).try_reserve_exact(HOST_COPIES * bytes).is_err() {
        let needed = (HOST_COPIES * bytes) as f64 / 1e9;
        return Err(format!(
            "{size} needs {needed:.1} GB on the host, which is past this process's limit (see ulimit -v)"
        )
        .into());
    }
    Ok(())
}

/// How many sets of inputs there are, and how many calls go through them.
fn rotation(target: &Target, bytes: usize, free: usize) -> (usize, usize) {
    let copies = (ROTATED_BYTES.min(free / 2) / bytes.max(1) + 1).min(64);
    if matches!(target, Target::Cpu) { (1, 1) } else { (copies, 12usize.next_multiple_of(copies)) }
}

/// A GPU's whole output is compared with the CPU's.
pub fn run_layer(
    context: &Context,
    target: &Target,
    layer: &Layer,
    options: Options,
    workspace: u64,
    out: &mut impl Write,
) -> Result<()> {
    let (problem, mut sized, free) =
        (|arena: &mut Arena| layer.problem(arena), Arena::at(ALIGNMENT), target.free_bytes()?);
    problem(&mut sized);
    let (length, bytes) = (sized.length, sized.length + workspace as usize);
    check_limits(layer, layer.multiplications(), bytes, free)?;
    if layer.multiplications() == 0.0 {
        return Ok(());
    }
    if matches!(target, Target::Gpu(_)) {
        match context.trial(&problem, options, std::thread::available_parallelism()?.get())?.error {
            error @ ..=LARGEST_ERROR => writeln!(out, "Check: ok, within {error:.1e} of the CPU context")?,
            error => return Err(format!("wrong result: it is off by {error:.1e} from the CPU context's").into()),
        }
    }
    // A few tokens read only the experts that they choose.
    let share = layer.experts.map_or(1, |[experts, top_k]| experts / top_k.saturating_mul(layer.size.m)).max(1);
    let (mut inputs, (copies, calls)) = (Arena::bytes_of(&problem), rotation(target, length / share as usize, free));
    inputs.resize(bytes, 0);
    let mut buffers = (0..copies.min(free / bytes)).map(|_| target.upload(&inputs)).collect::<Result<Vec<_>>>()?;
    let bases: Vec<_> = buffers.iter_mut().map(Buffer::address).collect();
    let seconds = target.time(|stream| {
        Ok(bases.iter().cycle().take(calls).try_for_each(|&base| {
            let options = Options { workspace: Workspace { address: base + length, bytes: workspace }, ..options };
            // SAFETY: the buffers outlive the work, which `time` waits for.
            unsafe { context.run_with(&*problem(&mut Arena::at(base)), options, stream) }
        })?)
    })? / calls as f64;
    Ok(writeln!(out, "Time: {:.2} us, {:.1} GFLOP/s", seconds * 1e6, 2.0 * layer.multiplications() / seconds / 1e9)?)
}

pub fn run(context: &Context, target: &Target, size: Size, options: Options, out: &mut impl Write) -> Result<()> {
    let (bytes, free) = (size.bytes().iter().sum::<usize>(), target.free_bytes()?);
    let in_tiles: f64 = [size.m, size.n, size.k].map(|extent| f64::from(extent.div_ceil(32)) * 32.0).iter().product();
    check_limits(&size, if matches!(target, Target::Cpu) { in_tiles } else { 0.0 }, bytes, free)?;
    if size.m == 0 || size.n == 0 {
        return Ok(());
    }
    let (copies, calls) = rotation(target, bytes, free);
    let (inputs, not_a_number) = (Inputs::random(size), vec![0xFF; size.bytes()[4]]);
    let upload_all = |_| {
        inputs.tensors.iter().chain([&not_a_number]).map(|bytes| target.upload(bytes)).collect::<Result<Vec<Buffer>>>()
    };
    let mut buffers = (0..copies).map(upload_all).collect::<Result<Vec<_>>>()?;
    let products: Vec<_> =
        buffers.iter_mut().map(|set| size.gemm(std::array::from_fn(|i| set[i].address()), options)).collect();

    let seconds = target.time(|stream| {
        // SAFETY: the buffers outlive the work, which `time` waits for.
        Ok(products.iter().cycle().take(calls).try_for_each(|gemm| unsafe { context.gemm(gemm, stream) })?)
    })? / calls as f64;
    writeln!(out, "Check: {}", check(&inputs, size, &buffers[0][4].download()?)?)?;
    let operations = 2.0 * f64::from(size.m) * f64::from(size.n) * f64::from(size.k);
    Ok(writeln!(
        out,
        "Time: {:.2} us, {:.1} GFLOP/s, {:.1} GB/s",
        seconds * 1e6,
        operations / seconds / 1e9,
        bytes as f64 / seconds / 1e9
    )?)
}

fn check(inputs: &Inputs, size: Size, output: &[u8]) -> Result<String> {
    let (n, count) = (size.n as usize, size.m as usize * size.n as usize);
    let found = |index: usize| bf16::from_le_bytes(output.as_chunks().0[index]).to_f64();
    if let Some(index) = (0..count).find(|&index| !found(index).is_finite()) {
        return Err(format!("wrong result: D[{}, {}] is {}", index / n, index % n, found(index)).into());
    }
    let (mut random, checked) = (Random::default(), count.min(CHECKED_OUTPUTS));
    for sample in 0..checked {
        let index = if checked == count { sample } else { random.below(count) };
        let (exact, magnitudes) = inputs.reference(index / n, index % n);
        // BF16's rounding, and the 13 or so bits that the tensor cores keep within a block.
        if (found(index) - exact).abs() > exact.abs() / 256.0 + magnitudes / 2048.0 {
            return Err(
                format!("wrong result: D[{}, {}] is {}, not {exact}", index / n, index % n, found(index)).into()
            );
        }
    }
    Ok(format!("ok, {checked} of {count} outputs compared with FP64"))
}
