//! Checks that all ranks are about to run the same round on the same tables.
//!
//! The ranks always compare their settings. They compare the tables' values by a digest, which takes
//! a pass over the table, so they avoid that where they can. Each round draws a random *stamp*, which
//! all ranks put on the version that it makes. Versions with the same stamp have the same values.

use std::hash::{BuildHasher, RandomState};

use foldhash::quality::FixedState;

use super::claim::Claim;
use super::run::Round;
use crate::averaging::proxy::AveragingProxy;
use crate::error::Result;
use crate::ranks::Group;
use crate::rows::Float;

/// Stands for the stamp of a version that no round across ranks has made.
const UNSTAMPED: u64 = 0;

/// Claims `tables`, if every rank can and all have the same. It also returns a stamp for the next
/// version of each table.
pub(super) fn claim<'table, T: Float>(
    group: &mut Group<'_>,
    round: &Round,
    tables: &[&'table AveragingProxy<T>],
) -> Result<(Vec<Claim<'table, T>>, Vec<u64>)> {
    let ((claims, stamps), received) = group.begin("run_across", |messages| {
        let claims = Claim::all(tables)?;
        let stamp = |claim: &Claim<'_, T>| claim.table.spares().take_stamp(claim.version().id());
        let stamps = Vec::from_iter(claims.iter().map(|claim| stamp(claim).unwrap_or(UNSTAMPED)));
        let random = RandomState::new();
        let next = Vec::from_iter((0..claims.len()).map(|table| random.hash_one(table) | 1));
        for to in messages {
            to.list(&stamps);
            to.list(&next);
        }
        Ok((describe(round, &claims), (claims, stamps)))
    })?;

    let mut is_known = Vec::from_iter(stamps.iter().map(|&stamp| stamp != UNSTAMPED));
    for from in &received {
        for (table, theirs) in from.slice_of::<u64>(stamps.len())?.iter().enumerate() {
            is_known[table] &= *theirs == stamps[table];
        }
    }
    if is_known.contains(&false) {
        let unknown = claims.iter().enumerate().filter(|&(t, _)| !is_known[t]);
        let digests = |_: &mut _| Ok((String::from_iter(unknown.map(describe_values)), ()));
        group.begin("run_across", digests)?;
    }
    // Every rank has drawn stamps, and all take those of rank 0.
    Ok((claims, received[0].slice_of(stamps.len())?.to_vec()))
}

fn describe<T: Float>(round: &Round, claims: &[Claim<'_, T>]) -> String {
    let mut lines = vec![
        format!("addresses of {} bits", usize::BITS),
        format!("{} workers", round.workers()),
        format!("{} tables of {}", claims.len(), T::DTYPE),
    ];
    for (position, claim) in claims.iter().enumerate() {
        let (table, limits) = (claim.table, claim.table.limits());
        let facts = [
            format!("the shape {:?}", [claim.version().nrows(), table.width()]),
            format!("the rule {:?}", table.rule()),
            format!("the norm limit {}", limits.norm.unwrap_or(f64::INFINITY)),
            format!("the copy memory limit {}", limits.copy_memory),
        ];
        lines.extend(facts.map(|fact| format!("{fact} for table {position}")));
    }
    lines.join("\n")
}

fn describe_values<T: Float>((position, claim): (usize, &Claim<'_, T>)) -> String {
    let bytes: &[u8] = bytemuck::cast_slice(claim.version().as_slice());
    let digest = FixedState::default().hash_one(bytes);
    format!("values with the digest {digest:016x} in table {position}\n")
}
