//! How the families choose and refuse configurations.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::panic;

use fastrand::Rng;
use naiad::cuda::families::{self, Config};
use naiad::problem::Problem;
use serde_json::{Value, json};

use crate::case::Case;
use crate::trials::{self, Trial};
use crate::{Outcome, cases, stand_in};

const IMAGE_SIZES: usize = 40;
/// A layer's first three sizes get up to three kernels each, and 20 in all are promised.
const MOST_VARYING_KERNELS: usize = 11;
const EDITS_TO_RUN: usize = 24;

const VARYING_LAYERS: [&str; 5] = [
    "bf16 nchw|nhwc in=64 out=128 filter=3 pad=1",
    "tf32 in=3 out=64 filter=7 stride=2 pad=3",
    "bf16 nchw|nhwc groups=96 filter=7 pad=3",
    "f32 in=6 out=16 filter=5",
    "f32 in=64 out=128 filter=3 pad=1",
];

/// A layer that keeps seeing new image sizes must stop compiling.
pub fn check_varying_sizes() -> Outcome<()> {
    let mut rng = Rng::with_seed(0);
    let sizes = (0..IMAGE_SIZES).map(|_| format!("{}x{}", rng.usize(8..200), rng.usize(8..200)));
    let sizes = sizes.collect::<Vec<_>>().join("|");
    let mut failures = Vec::new();
    for layer in VARYING_LAYERS {
        let words =
            format!("{} {layer} batch=4 varying multiprocessors=132 sm=90|80", cases::PASSES);
        for of_layer in Case::expand(&format!("{words} size={sizes}")).chunks(IMAGE_SIZES) {
            failures.extend(excess_kernels(of_layer, MOST_VARYING_KERNELS));
        }
    }
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n")) }
}

/// A linear layer or gate that sees every row count up to 2,000 stays on 8 kernels.
pub fn check_row_counts() -> Outcome<()> {
    let rows = (1..=2000).filter(|rows| *rows < 70 || rows % 32 < 2).map(|rows| rows.to_string());
    let rows: Vec<_> = rows.collect();
    let layers = [
        "columns=11264 depth=4096",
        "columns=4096 depth=11264",
        "columns=1536 depth=576",
        "columns=120 depth=400",
        "columns=768 depth=3072",
        "columns=2048 depth=100",
        "columns=50257 depth=768",
    ];
    let mut failures = Vec::new();
    for layer in layers {
        let words = format!(
            "linear|gated bf16|tf32|f32 {layer} multiprocessors=132 sm=90|80 rows={}",
            rows.join("|")
        );
        failures.extend(
            Case::expand(&words).chunks(rows.len()).filter_map(|cases| excess_kernels(cases, 8)),
        );
    }
    if failures.is_empty() { Ok(()) } else { Err(failures.join("\n")) }
}

/// A weight gradient's splits must fill the GPU for its own rows, and not for their class's.
pub fn check_weight_gradients() -> Outcome<()> {
    let words = "linear bf16 rows=320|512|1280 columns=384|1536 depth=30000 \
        input=transposed weight=transposed multiprocessors=132";
    for trial in trials::of(Case::expand(words)).iter().filter(|it| it.label.contains(" #0 ")) {
        let blocks = trial.program()?.launches[0].grid.blocks;
        if blocks < 132 * 3 / 4 {
            return Err(format!("{} has only {blocks} blocks", trial.label));
        }
    }
    Ok(())
}

/// Kinds of guess that were timed at 1.2 to 2.8 times the best candidate's time.
pub fn check_slow_guesses() -> Outcome<()> {
    type IsSlow = fn(&Value) -> bool;
    let kinds: [(&str, IsSlow); 8] = [
        ("forward bf16 batch=2|16 in=256 out=3 size=200x304", |it| it["family"] != "hopper_matmul"),
        ("forward bf16 nhwc batch=48|64 in=48 out=32 size=56x56", |it| {
            it["family"] == "hopper_matmul"
        }),
        ("forward|input_grad bf16 nhwc batch=256 in=512 out=512 size=2x2 filter=3 pad=1", |it| {
            it["shared"] != "sums"
        }),
        ("linear bf16 rows=1|16 columns=11264|13824 depth=4096 weight=transposed", |it| {
            it["columns"].as_u64().is_some_and(|columns| columns % 16 != 0)
        }),
        ("input_grad bf16 batch=64|96 in=64 out=256 size=56x56", |it| {
            it["width"].as_u64().is_some_and(|width| width % 64 != 0)
        }),
        ("forward f32 batch=8 in=1 out=256|512 size=1x80000 filter=1x10 stride=1x5", |it| {
            it["family"] != "direct"
        }),
        ("weight_grad f32 batch=256 in=3|4 out=32 size=84x84 filter=8 stride=4", |it| {
            it["family"] == "direct"
        }),
        (
            "forward|input_grad bf16 nhwc batch=64 in=512 out=512 size=7x7 filter=3 pad=1 sm=89",
            |it| it["sharing"] == "turns" && it["resident"] == 1,
        ),
    ];
    for (words, is_slow) in kinds {
        let multiprocessors = if words.contains("sm=89") { 128 } else { 132 };
        for case in Case::expand(&format!("{words} multiprocessors={multiprocessors}")) {
            let guess = json!(families::candidates(&case.problem, case.sizes, &case.gpu)[0]);
            if is_slow(&guess) {
                return Err(format!("`{}` gets {guess}", case.text));
            }
        }
    }
    Ok(())
}

/// The products of a 16-bit backward pass copy a factor only to align it, and keep its order.
pub fn check_copies() -> Outcome<()> {
    let words = "linear bf16|f16 rows=1024|50257 columns=768|771 depth=1024|1027 \
        input=first|transposed|transposed,shifted weight=transposed multiprocessors=132 sm=90|80";
    let mut copies = 0;
    for trial in trials::of(Case::expand(words)) {
        for kernel in trial.program()?.launches.into_iter().map(|launch| launch.kernel) {
            copies += usize::from(kernel.source.contains("TRANSPOSES = false"));
            if kernel.source.contains("TRANSPOSES = true") {
                return Err(format!("{} makes a transposed copy", trial.label));
            }
        }
    }
    if copies > 0 { Ok(()) } else { Err("no unaligned factor was copied".into()) }
}

/// Copies and splits together stay within the call's tensors and 32 MiB, even where each is large.
pub fn check_workspace() -> Outcome<()> {
    let layers = [
        "batch=4 in=2048 out=256 size=65x65 filter=3 pad=24 dilation=24",
        "batch=2 in=2560 out=1280 size=8x8 filter=3 pad=1",
        "batch=2 in=2050 out=2047 size=16x16 filter=3 stride=2 pad=1 weight=transposed",
        "batch=128 in=1023 out=2050 size=14x14 stride=1|2",
        "batch=256 in=33 out=250 size=57x57 filter=3 pad=1",
    ];
    let words = |layer| {
        format!("{} bf16|tf32 nchw|nhwc {layer} multiprocessors=132 sm=90|80", cases::PASSES)
    };
    for trial in trials::of(layers.iter().flat_map(|layer| Case::expand(&words(layer))).collect()) {
        let Problem::Conv(conv) = trial.case.problem else { unreachable!("all are convolutions") };
        let shapes = [conv.input_shape(), conv.weight_shape(), conv.output_shape()];
        let elements: usize = shapes.iter().map(|shape| shape.iter().product::<usize>()).sum();
        let taken = trial.program()?.workspace_bytes;
        if taken > elements * conv.numerics.dtype.bytes() + (32 << 20) {
            return Err(format!("{} takes {taken} bytes", trial.label));
        }
    }
    Ok(())
}

/// A complaint, if the cases' best guesses take more than `most` kernels in all.
fn excess_kernels(cases: &[Case], most: usize) -> Option<String> {
    let mut kernels = HashSet::new();
    let mut leading_guesses = HashMap::new();
    for Case { problem, sizes, gpu, .. } in cases {
        let own = families::candidates(problem, *sizes, gpu)[0];
        // As in the registry, where the first of a bucket of rows guesses for the others.
        let shared = match problem {
            Problem::Matmul(it) => {
                *leading_guesses.entry(it.rows.next_power_of_two()).or_insert(own)
            }
            _ => own,
        };
        let program = |config| families::program(problem, &config, *sizes, gpu);
        let program = program(shared).or_else(|_| program(own)).expect("it applies");
        kernels.extend(program.launches.into_iter().map(|launch| launch.kernel));
    }
    let count = format!("{} kernels for `{}`", kernels.len(), cases[0].text);
    if trials::setting("VERBOSE").is_some() {
        eprintln!("{count}");
    }
    (kernels.len() > most).then_some(count)
}

/// Stored choices may come back edited. Each edit is refused, or gives a kernel that is right.
pub fn check_edits() -> Outcome<()> {
    let mut originals = trials::of(trials::chosen_cases(cases::ragged()));
    if !trials::are_chosen() {
        trials::keep_one_of_each_kernel(&mut originals, |_, _| ());
    }
    let (mut accepted, mut panics) = (Vec::new(), BTreeSet::new());
    for original in &originals {
        for edited in edits(&serde_json::to_value(original.config).unwrap()) {
            let Ok(config) = serde_json::from_value::<Config>(edited) else { continue };
            let trial: Trial = original.with(config, "edited");
            match panic::catch_unwind(panic::AssertUnwindSafe(|| trial.program())) {
                Ok(Ok(_)) if config != original.config => accepted.push(trial),
                Ok(_) => {}
                Err(_) => drop(panics.insert(trial.label)),
            }
        }
    }
    if !panics.is_empty() {
        return Err(format!("these panic:\n{}", Vec::from_iter(panics).join("\n")));
    }
    if !trials::are_chosen() {
        Rng::with_seed(0).shuffle(&mut accepted);
        accepted.truncate(EDITS_TO_RUN);
    }
    trials::check_all(&accepted, stand_in::try_out)
}

/// Every value that differs from this one in a single number or switch.
fn edits(value: &Value) -> Vec<Value> {
    let replacing = |key: &dyn Fn(&mut Value) -> &mut Value| {
        let with = |edit| {
            let mut whole = value.clone();
            *key(&mut whole) = edit;
            whole
        };
        edits(key(&mut value.clone())).into_iter().map(with).collect::<Vec<_>>()
    };
    match value {
        Value::Bool(switch) => vec![(!switch).into()],
        Value::Number(number) => {
            let n = number.as_u64().expect("configurations hold counts");
            BTreeSet::from([0, n / 2, n + 1, n * 2, 1 << 32, u64::MAX])
                .into_iter()
                .map(Value::from)
                .collect()
        }
        Value::Array(items) => (0..items.len()).flat_map(|i| replacing(&|it| &mut it[i])).collect(),
        Value::Object(map) => map.keys().flat_map(|key| replacing(&|it| &mut it[key])).collect(),
        _ => Vec::new(),
    }
}
