//! Gives a fusion launches of its own, where a family's kernel cannot carry it.
//!
//! A prologue then writes its factor to the workspace. An epilogue runs over the rounded result, in
//! place. So every family runs every fusion, and carries those that it is good at.

use super::common::fusion::Epilogue;
use super::common::{Family, Target};
use super::pointwise::MemoryPass;
use crate::Result;
use crate::cuda::program::Program;
use crate::error::require;
use crate::problem::{ConvProblem, Fusion, MatmulProblem, Operand, Problem};

/// The problem without an epilogue that no family carries.
pub fn fusable_part(problem: &Problem) -> Problem {
    match problem {
        Problem::Conv(conv) if !Epilogue::of_conv(conv).may_be_carried() => {
            without_epilogue(problem)
        }
        _ => *problem,
    }
}

fn without_epilogue(problem: &Problem) -> Problem {
    let epilogue = Fusion::default();
    match *problem {
        Problem::Conv(conv) => Problem::Conv(ConvProblem { epilogue, ..conv }),
        Problem::Matmul(matmul) => Problem::Matmul(MatmulProblem { epilogue, ..matmul }),
        other => other,
    }
}

/// The family's launches, and any that have to go around them.
pub fn complete<F: Family>(tiles: &F, problem: &Problem, target: Target) -> Result<Program> {
    if let Problem::Conv(conv) = problem
        && let Some(shape) = conv.dense_shape(conv.source())
        && !conv.prologue.is_plain()
        && !tiles.carries_prologue(problem, target)
    {
        let rest = Problem::Conv(ConvProblem { prologue: Fusion::default(), ..*conv });
        let mut program = complete(tiles, &rest, target)?;
        let factor = program.reserve(shape.elements() * conv.numerics.dtype.bytes());
        program.rebind(conv.source(), factor);
        let later = std::mem::take(&mut program.launches);
        let (fusion, value) = (&conv.prologue, conv.source().into());
        let (numerics, side) = (conv.numerics, Operand::Prologue);
        MemoryPass { fusion, numerics, shape, value, result: Some(factor), side }
            .append(&mut program, target)?;
        program.launches.extend(later);
        return Ok(program);
    }

    if let Problem::Matmul(MatmulProblem { row_norm: Some(_), .. }) = problem {
        require(tiles.carries_prologue(problem, target), "the family cannot normalise rows")?;
    }

    let fusion = &problem.epilogue();
    let is_carried = !fusion.may_need_own_pass() || tiles.carries_epilogue(problem, target);
    let shape = problem.result_shape().filter(|_| !is_carried && problem.is_tunable());
    let Some(shape) = shape else { return tiles.program(problem, target) };
    let mut program = tiles.program(&without_epilogue(problem), target)?;
    let value = problem.result().into();
    let result = (!fusion.returns_value()).then_some(value);
    MemoryPass {
        fusion,
        numerics: problem.numerics(),
        shape,
        value,
        result,
        side: Operand::Epilogue,
    }
    .append(&mut program, target)?;
    Ok(program)
}
