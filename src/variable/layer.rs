//! One layer of variables: its rules for writing, and how it shows over the layers below.
//!
//! A variable is stored under its address and again under its name, in one trie, so that both
//! change in one swap and either finds it in one walk.

use super::key::{Address, StoredKey, VariableKey};
use super::{Usage, Variable};
use crate::map::{Entry, Map, MapVersion, Trie};

#[derive(Clone)]
pub(super) struct Record {
    pub(super) address: Address,
    pub(super) variable: Variable,
    /// When the address was first put in this layer.
    serial: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Totals {
    pub(super) usage: Usage,
    next_serial: u64,
}

pub(super) type Layer = Map<StoredKey, Record, Totals>;
pub(super) type LayerVersion = MapVersion<StoredKey, Record, Totals>;
pub(super) type Records = Trie<StoredKey, Record>;

/// Stores `variable` at `address`, and returns the variable that was there.
pub(super) fn put(
    records: &mut Records,
    totals: &mut Totals,
    address: Address,
    mut variable: Variable,
) -> Option<Variable> {
    variable.address = Some(address);
    let old = remove(records, totals, address.into());
    let serial = old.as_ref().map_or(totals.next_serial, |old| old.serial);
    totals.next_serial += 1;
    if let Some(old) = &old {
        inherit(&mut variable, &old.variable);
    }
    totals.usage.add(&variable);

    let name = variable.name.clone();
    let record = Record {
        address,
        variable,
        serial,
    };
    if let Some(name) = name {
        if let Some(mut bearer) = records.get(&VariableKey::Name(&name)).cloned() {
            bearer.variable.name = None;
            records.insert(StoredKey::Address(bearer.address), bearer);
        }
        records.insert(StoredKey::Name(name), record.clone());
    }
    records.insert(StoredKey::Address(address), record);
    old.map(|old| old.variable)
}

/// Removes a variable under all its keys.
pub(super) fn remove(
    records: &mut Records,
    totals: &mut Totals,
    key: VariableKey<'_>,
) -> Option<Record> {
    let record = records.get(&key)?.clone();
    records.remove(&VariableKey::from(record.address));
    if let Some(name) = record.variable.name() {
        records.remove(&VariableKey::Name(name));
    }
    totals.usage.subtract(&record.variable);
    Some(record)
}

/// Gives `variable` what belongs to the address that it takes over from `old`.
fn inherit(variable: &mut Variable, old: &Variable) {
    variable.placeholder |= old.placeholder;
    variable.name = variable.name.take().or_else(|| old.name.clone());
}

/// What is at `address` when `records` are laid over layers that have `below` there.
///
/// The result is as if this layer's variables had been put over those below: a name used here is
/// taken from its bearer below, and a variable inherits from the one that it hides.
pub(super) fn overlay(
    records: &Records,
    address: Address,
    mut below: Option<Variable>,
) -> Option<Variable> {
    if let Some(below) = &mut below {
        (below.name).take_if(|name| records.get(&VariableKey::Name(name)).is_some());
    }
    let Some(own) = records.get(&VariableKey::from(address)) else {
        return below;
    };
    let mut own = own.variable.clone();
    if let Some(below) = &below {
        inherit(&mut own, below);
    }
    Some(own)
}

/// Each variable once, in no useful order.
pub(super) fn each(records: &Records) -> impl Iterator<Item = &Record> {
    let by_address = |entry: &&Entry<_, _>| matches!(entry.key(), StoredKey::Address(_));
    records.iter().filter(by_address).map(Entry::value)
}

/// Each variable once, in the order in which the addresses were first put.
pub(super) fn in_order(records: &Records) -> Vec<&Record> {
    let mut all: Vec<_> = each(records).collect();
    all.sort_unstable_by_key(|record| record.serial);
    all
}
