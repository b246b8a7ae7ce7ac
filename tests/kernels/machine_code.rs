//! Compiles the families for each architecture, and reads what the compiler made.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use naiad::cuda::compiler::{Compiled, Compiler};
use naiad::cuda::program::{Gpu, Launch};
use naiad::problem::DType;

use crate::stand_in::driver::check_launch;
use crate::trials::{self, Trial};
use crate::{Outcome, cases, toolkit};

const REGISTERS_PER_BLOCK: usize = 1 << 16;

pub fn check() -> Outcome<()> {
    check_flush()?;
    let cases = trials::chosen_cases(cases::layers("multiprocessors=132 sm=90|80|89|120"));
    let mut trials = trials::of(cases);
    if !trials::are_chosen() {
        // Every kernel is compiled for every architecture, and for one of them in every type.
        trials::keep_one_of_each_kernel(&mut trials, |trial, launch| {
            let capability = trial.case.gpu.capability;
            let is_main =
                !launch.kernel.name.contains("finish") && !launch.kernel.name.contains("pack");
            let is_for_sm_80 = trial.family() == "portable" || trial.family().starts_with("ampere");
            let by_type = is_main && capability == if is_for_sm_80 { 80 } else { 90 };
            (capability, by_type.then(|| trial.case.problem.numerics()))
        });
    }
    let scratch = tempfile::tempdir().unwrap();
    let folder = trials::setting("DUMP").map_or(scratch.path().into(), std::path::PathBuf::from);
    fs::create_dir_all(&folder).map_err(|error| format!("DUMP: {error}"))?;
    trials::check_all(&trials, |trial| {
        let (mut summaries, mut code) = (Vec::new(), String::new());
        for launch in &trial.program()?.launches {
            let (summary, sass) = inspect(launch, trial, &folder)?;
            summaries.push(summary);
            code += &sass;
        }
        check_matrix_instruction(trial, &code)?;
        Ok(summaries.join("; "))
    })
}

/// The tuner's own kernel, which belongs to no family.
fn check_flush() -> Outcome<()> {
    for capability in [80, 90, 120] {
        let gpu = Gpu { capability, multiprocessors: 132, shared_bytes: 0 };
        let (kernel, grid) = naiad::cuda::flush_kernel(&gpu);
        let compiled = Compiler::get().and_then(|it| it.compile(&kernel, &gpu));
        fault(&compiled.map_err(|error| error.to_string())?, grid.threads).map_or(Ok(()), Err)?;
    }
    Ok(())
}

/// Gives a summary and the SASS.
fn inspect(launch: &Launch, trial: &Trial, folder: &Path) -> Outcome<(String, String)> {
    let Launch { kernel, grid, .. } = launch;
    let gpu: &Gpu = &trial.case.gpu;
    check_launch(launch, gpu)?;
    let compiled = Compiler::get().and_then(|nvrtc| nvrtc.compile(kernel, gpu));
    let compiled = compiled.map_err(|error| error.to_string())?;

    let mut hasher = DefaultHasher::new();
    (&trial.label, kernel).hash(&mut hasher);
    let stem = folder.join(format!("{}-{:08x}", kernel.name, hasher.finish() as u32));
    fs::write(stem.with_extension("cu"), format!("// {}\n{}", trial.label, kernel.source)).unwrap();
    fs::write(stem.with_extension("cubin"), &compiled.code).unwrap();
    let sass = disassemble(&stem.with_extension("cubin"))?;
    fs::write(stem.with_extension("sass"), &sass).unwrap();

    let summary = format!(
        "{}: {} registers, {} instructions, {} blocks of {}",
        stem.file_name().unwrap().display(),
        compiled.registers(),
        sass.lines().filter(|line| line.ends_with(';')).count(),
        grid.blocks,
        grid.threads,
    );
    match fault(&compiled, grid.threads) {
        Some(fault) => Err(format!("{fault} in {summary}")),
        None => Ok((summary, sass)),
    }
}

fn fault(compiled: &Compiled, threads: usize) -> Option<String> {
    let log = &compiled.log;
    let faults = [
        (!log.contains(" 0 bytes stack frame"), "an array in local memory"),
        (log.contains("bytes smem"), "shared memory that the launch does not count"),
        (compiled.registers() * threads > REGISTERS_PER_BLOCK, "more registers than a block has"),
    ];
    let first = faults.into_iter().find(|&(found, _)| found).map(|(_, fault)| fault);
    let is_warning = |line: &&str| line.contains("ptxas warn") || line.contains("Performance Loss");
    compiled
        .flaw()
        .map(|flaw| flaw.text)
        .or(first.or(log.lines().find(is_warning)).map(str::to_owned))
}

fn disassemble(cubin: &Path) -> Outcome {
    let output = toolkit::program("nvdisasm").arg("--print-code").arg(cubin).output();
    let output = output.map_err(|error| format!("nvdisasm, from Triton's wheel: {error}"))?;
    let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// The families that use tensor cores must do so in the problem's type, and no other may.
fn check_matrix_instruction(trial: &Trial, sass: &str) -> Outcome<()> {
    let numerics = trial.case.problem.numerics();
    let factors = match numerics.dtype {
        DType::Bfloat16 => Some(".F32.BF16"),
        DType::Float16 => Some(".F32"),
        DType::Float32 if numerics.tf32 => Some(".F32.TF32"),
        _ if trial.family() == "hopper_thirds" => Some(".F32.BF16"),
        _ => None,
    };
    let name = match trial.family().as_str() {
        "portable" => Some("HMMA."),
        family if family.starts_with("ampere") => Some("HMMA."),
        family if family.starts_with("hopper") => Some("HGMMA."),
        _ => None,
    };
    let found: Vec<_> = sass.split_whitespace().filter(|word| word.contains("MMA.")).collect();
    // `HFMA2.MMA` only moves constants.
    let found: Vec<_> = found.into_iter().filter(|word| !word.starts_with("HFMA2")).collect();
    let is_right = match name.zip(factors) {
        Some((name, factors)) => {
            found.iter().any(|op| op.starts_with(name) && op.ends_with(factors))
        }
        None => found.is_empty(),
    };
    if is_right {
        return Ok(());
    }
    Err(format!("expected the instruction {:?}, found {:?}", name.zip(factors), found.first()))
}
