//! Which of the families' offers become a problem's candidates, and in what order.

use std::mem::discriminant;

use super::common::{Offer, Target, size_class};
use super::list::{Config, offers, program};
use super::unfused;
use crate::backend::Sizes;
use crate::cuda::costs::Costs;
use crate::cuda::program::Gpu;
use crate::problem::{ConvPass, Problem};

/// Families of one claim whose best times are within this factor take turns at the top.
const CONTENDING: f64 = 1.3;
/// The most candidates of a family that does not contend.
const MOST_SPARE: usize = 4;

/// The configurations worth timing, best guess first. Never empty.
pub fn candidates(problem: &Problem, sizes: Sizes, gpu: &Gpu) -> Vec<Config> {
    // A deterministic call's bits follow from its first candidate, so no setting may change that.
    let costs = if problem.numerics().deterministic { Costs::shipped } else { Costs::chosen }(gpu);
    let target = Target { gpu, sizes, costs };
    let suits = |config: &Config| program(problem, config, sizes, gpu).is_ok();
    // The guess is made for the problem's class of sizes, which keeps a layer on a few kernels.
    let own = unfused::fusable_part(problem);
    let typical = size_class::typical(&own, target);
    let mut proposed = ranked(&typical, target);
    if let Problem::Matmul(_) = problem {
        proposed.truncate(1);
        proposed.iter_mut().for_each(|guess| *guess = guess.steadied(&own, target));
        proposed.extend(ranked(&own, target));
    } else if !proposed.first().is_some_and(suits) {
        let wider = size_class::wider(&typical, sizes).map(|wider| ranked(&wider, target));
        let suited = wider.filter(|configs| configs.first().is_some_and(suits));
        proposed = suited.unwrap_or_else(|| ranked(&own, target));
    }
    let mut configs = Vec::new();
    for config in proposed {
        if !configs.contains(&config) && suits(&config) {
            configs.push(config);
        }
    }
    configs
}

/// What a configuration's model would give it under `costs`, if its family has one.
pub fn cycles(
    problem: &Problem,
    config: &Config,
    sizes: Sizes,
    gpu: &Gpu,
    costs: &Costs,
) -> Option<f64> {
    config.cycles(&unfused::fusable_part(problem), Target { gpu, sizes, costs })
}

/// The rank of the claim of each configuration's family. Cycles decide only between equal ranks.
pub fn claims(problem: &Problem, configs: &[Config], sizes: Sizes, gpu: &Gpu) -> Vec<u8> {
    let target = Target { gpu, sizes, costs: Costs::shipped(gpu) };
    let offers = offers(&unfused::fusable_part(problem), target);
    let claim = |config| {
        let is_kin = |(other, _): &(Config, f64)| discriminant(other) == discriminant(config);
        let offer = offers.iter().find(|offer| offer.ranked.iter().any(is_kin));
        offer.map_or(u8::MAX, |offer| offer.claim as u8)
    };
    configs.iter().map(claim).collect()
}

fn ranked(problem: &Problem, target: Target) -> Vec<Config> {
    let mut offers = offers(problem, target);
    offers.retain(|offer| !offer.ranked.is_empty());
    let best = |offer: &Offer<Config>| offer.ranked[0].1;
    offers.sort_by(|a, b| a.claim.cmp(&b.claim).then(best(a).total_cmp(&best(b))));
    let contends = |it: &Offer<Config>| {
        it.claim == offers[0].claim && best(it) <= CONTENDING * best(&offers[0])
    };
    let (contenders, others) = offers.split_at(offers.partition_point(contends));
    // As many as compile in one round on 16 cores, and within 3 s.
    let most: usize = match problem {
        Problem::Conv(conv) if conv.pass != ConvPass::WeightGrad => 12,
        _ => 15,
    };
    let first = in_turns(contenders, most).take(most - others.len());
    first.chain(in_turns(others, MOST_SPARE)).take(most).collect()
}

fn in_turns(offers: &[Offer<Config>], turns: usize) -> impl Iterator<Item = Config> {
    (0..turns)
        .flat_map(move |turn| offers.iter().filter_map(move |it| Some(it.ranked.get(turn)?.0)))
}
