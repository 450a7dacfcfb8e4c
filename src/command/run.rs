//! Computes, checks and times one product.

use std::hint::black_box;
use std::io::Write;

use half::bf16;

use super::product::{Inputs, Random, Size};
use super::target::{Buffer, HOST_COPIES, Result, Target};
use crate::context::Context;
use crate::types::Options;

/// More than any L2 holds.
const ROTATED_BYTES: usize = 200_000_000;
const CHECKED_OUTPUTS: usize = 4096;

/// Of the CPU context, whose tiles are 32 on each side: a few minutes on two cores.
const MOST_MULTIPLICATIONS_LOG2: u32 = 39;

/// Refuses at once what would end in an abort or a long wait.
fn check_limits(target: &Target, size: Size, bytes: usize, free: usize) -> Result<()> {
    if bytes > free {
        return Err(format!(
            "{size} needs {:.1} GB, but there is room for {:.1} GB",
            bytes as f64 / 1e9,
            free as f64 / 1e9
        )
        .into());
    }
    let multiplications: u128 =
        [size.m, size.n, size.k].map(|extent| u128::from(extent).next_multiple_of(32)).iter().product();
    if matches!(target, Target::Cpu) && multiplications > 1 << MOST_MULTIPLICATIONS_LOG2 {
        let rule = "M x N x K, each rounded up to 32";
        return Err(format!(
            "{size} would take too long: on the CPU, the limit is 2^{MOST_MULTIPLICATIONS_LOG2} for {rule}"
        )
        .into());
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

pub fn run(context: &Context, target: &Target, size: Size, options: Options, out: &mut impl Write) -> Result<()> {
    let (bytes, free) = (size.bytes().iter().sum::<usize>(), target.free_bytes()?);
    check_limits(target, size, bytes, free)?;
    if size.m == 0 || size.n == 0 {
        return Ok(());
    }
    let (copies, calls) = match target {
        Target::Cpu => (1, 1),
        Target::Gpu(_) => {
            let copies = (ROTATED_BYTES.min(free / 2) / bytes + 1).min(64);
            (copies, 12usize.next_multiple_of(copies))
        }
    };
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
