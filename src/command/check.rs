//! The self-test of a card.

use std::io::Write;

use super::problems::PROBLEMS;
use super::target::Result;
use crate::context::Context;
use crate::context::trial::LARGEST_ERROR;
use crate::types::Options;

pub fn check(context: &Context, out: &mut impl Write) -> Result<()> {
    let mut failures = 0;
    for (name, problem) in PROBLEMS {
        let (is_right, text) = match context.trial(problem, Options::default(), 1) {
            Ok(trial) => {
                let kernel = trial.kernel.split(",share").next().unwrap_or_default();
                (trial.error <= LARGEST_ERROR, format!("error {:<8.1e} {kernel}", trial.error))
            }
            Err(error) => (false, error.to_string()),
        };
        failures += usize::from(!is_right);
        writeln!(out, "{:<6} {name:<38} {text}", if is_right { "ok" } else { "FAILED" })?;
    }
    let remark = context.info().remark;
    match failures {
        0 if remark.is_empty() => Ok(writeln!(out, "All {} checks passed.", PROBLEMS.len())?),
        0 => Err(remark.into()),
        _ => Err(format!("{failures} of {} checks failed", PROBLEMS.len()).into()),
    }
}
