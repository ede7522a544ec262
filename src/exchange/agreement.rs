//! Checks that all ranks are about to run the same round on the same tables.
//!
//! Each rank describes its round in lines of text, and all compare them with rank 0's. Values are
//! compared by digest, which takes a pass over the table. That is needed only for a version that no
//! round here has made: the others are known by a serial number that all ranks gave them together.

use std::hash::BuildHasher;

use foldhash::HashMap;
use foldhash::quality::FixedState;

use super::step::{Exchange, Recipients};
use super::wire::Wire;
use crate::averaging::round::Claim;
use crate::averaging::{AveragingProxy, Round};
use crate::error::{Error, Result};
use crate::rows::Float;
use crate::tensor::TensorId;

/// The versions that are known to be equal on all ranks.
#[derive(Default)]
pub(super) struct Agreed {
    serials: HashMap<TensorId, usize>,
    /// The last serial number. None is 0, which stands for an unknown version.
    last: usize,
}

/// Dropped tables leave their versions behind, so past this many all are forgotten.
const MOST_VERSIONS: usize = 4096;

impl Agreed {
    /// Claims `tables`, if every rank can and all have the same.
    pub(super) fn claim<'table, T: Float>(
        &mut self,
        exchange: &mut Exchange<impl Wire>,
        round: &Round,
        tables: &[&'table AveragingProxy<T>],
    ) -> Result<Vec<Claim<'table, T>>> {
        let (claims, serials) = exchange.step(Recipients::All, |out| {
            let claims = Claim::all(tables)?;
            let serial = |claim: &Claim<'_, T>| self.serials.get(&claim.version().id());
            let serials = Vec::from_iter(claims.iter().map(|claim| *serial(claim).unwrap_or(&0)));
            out[0].push_bytes(describe(round, &claims).as_bytes());
            serials
                .iter()
                .for_each(|&serial| out[0].push_number(serial));
            Ok((claims, serials))
        })?;
        compare(exchange)?;

        let mut known = Vec::from_iter(serials.iter().map(|&serial| serial != 0));
        for mut from in exchange.received() {
            from.bytes();
            (known.iter_mut().zip(&serials))
                .for_each(|(known, &ours)| *known &= from.number() == ours);
        }
        let unknown = || {
            claims
                .iter()
                .enumerate()
                .filter(|&(position, _)| !known[position])
        };
        if unknown().next().is_some() {
            exchange.step(Recipients::All, |out| {
                out[0].push_bytes(String::from_iter(unknown().map(describe_values)).as_bytes());
                Ok(())
            })?;
            compare(exchange)?;
            unknown().for_each(|(_, claim)| self.record(claim.version().id()));
        }
        Ok(claims)
    }

    /// Records that a round has replaced an agreed version.
    pub(super) fn replace(&mut self, before: TensorId, after: TensorId) {
        self.serials.remove(&before);
        self.record(after);
    }

    fn record(&mut self, version: TensorId) {
        if self.serials.len() >= MOST_VERSIONS {
            self.serials.clear();
        }
        self.last += 1;
        self.serials.insert(version, self.last);
    }
}

fn describe<T: Float>(round: &Round, claims: &[Claim<'_, T>]) -> String {
    let (version, bits) = (env!("CARGO_PKG_VERSION"), usize::BITS);
    let mut lines = vec![
        format!("tensorhold {version} for {bits} bits"),
        format!("{} workers", round.workers()),
        format!("{} tables of {}", claims.len(), T::DTYPE),
    ];
    for (position, claim) in claims.iter().enumerate() {
        let table = claim.table;
        let facts = [
            format!("the shape {:?}", [claim.version().nrows(), table.width()]),
            format!("the rule {:?}", table.rule()),
            format!(
                "the norm limit {}",
                table.limits().norm.unwrap_or(f64::INFINITY)
            ),
            format!("the copy memory limit {}", table.limits().copy_memory),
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

/// Refuses the round unless every message starts with the same text as rank 0's.
fn compare(exchange: &Exchange<impl Wire>) -> Result<()> {
    let texts = Vec::from_iter(exchange.received().map(|mut from| from.text()));
    for (rank, text) in texts.iter().enumerate() {
        if let Some((theirs, first)) = text.lines().zip(texts[0].lines()).find(|(a, b)| a != b) {
            let reason = format!("rank {rank} has {theirs}, and rank 0 has {first}");
            return Err(Error::invalid("round across ranks", reason));
        }
    }
    Ok(())
}
