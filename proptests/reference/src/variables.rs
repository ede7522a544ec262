//! A layer is a list of variables, and a proxy shows what putting its own over its backing's would
//! give. The subject is a space, a proxy over it, and a proxy over that.
//!
//! A proxy's write by name, and its removal, are one step here. The subject consults the backing a
//! moment earlier, which shows only if the backing changes that key in between.

use std::sync::Arc;

use arbitrary::Arbitrary;
use tensorhold::ndarray::Array1;
use tensorhold::{Usage, Variable, VariableKey, VariableProxy, VariableSpace, Variables};

use crate::{Answer, Pick, Reference, Subject, ToAnswer};

/// 0 is the space.
pub type Layer = Pick<3>;
pub type Name = Pick<3>;

/// Ids run from -2 to 1.
#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct Address(pub Pick<4>, pub Pick<2>);

impl Address {
    fn pair(self) -> (i64, u32) {
        (i64::from(self.0.0) - 2, self.1.0.into())
    }
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Key {
    At(Address),
    Named(Name),
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub struct New {
    /// A tensor of this many bytes. Zero is a placeholder.
    pub bytes: Pick<6>,
    pub name: Option<Name>,
    pub address: Option<Address>,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
pub enum Call {
    Get(Key),
    Contains(Key),
    ContainsExternal(Key),
    Put(Key, New),
    PutOutput(New),
    Replace(New),
    Remove(Key),
    Variables,
    ExternalVariables,
    Placeholders,
    Len,
    IsEmpty,
    Usage,
    LayerUsage,
}

#[derive(Arbitrary, Clone, Debug)]
pub enum Op {
    On(Layer, Call),
    /// The same as `On`. With this and `Put`, most generated calls are on the layers, many of them puts.
    OnToo(Layer, Call),
    Put(Layer, Key, New),
    /// Clones the layer, makes the call on the clone, and lists the clone. Not atomic for a proxy.
    OnClone(Layer, Call),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
struct Var {
    address: (i64, u32),
    name: Option<Name>,
    bytes: usize,
    placeholder: bool,
}

/// Shows the keys and content. All ids that the space chose itself show as one.
fn show((id, index): (i64, u32), name: Option<&str>, bytes: usize, placeholder: bool) -> Answer {
    (((id.max(-99), index), name), (bytes, placeholder)).answer()
}

impl ToAnswer for Var {
    fn answer(&self) -> Answer {
        show(
            self.address,
            self.name.map(Name::name).as_deref(),
            self.bytes,
            self.placeholder,
        )
    }
}

impl Var {
    fn has(&self, key: Key) -> bool {
        match key {
            Key::At(address) => self.address == address.pair(),
            Key::Named(name) => self.name == Some(name),
        }
    }

    fn external(&self) -> bool {
        self.address.0 < 0
    }
}

/// The one rule for storing. Returns what was displaced.
fn put(layer: &mut Vec<Var>, mut new: Var) -> Option<Var> {
    let position = layer.iter().position(|var| var.address == new.address);
    let old = position.map(|position| layer[position].clone());
    if let Some(old) = &old {
        new.name = new.name.or(old.name);
        new.placeholder |= old.placeholder;
    }
    layer
        .iter_mut()
        .for_each(|var| var.name = var.name.filter(|&name| Some(name) != new.name));
    match position {
        Some(position) => layer[position] = new,
        None => layer.push(new),
    }
    old
}

fn usage(vars: &[Var]) -> Answer {
    Answer::list([true, false].map(|external| {
        let side = vars.iter().filter(|var| var.external() == external);
        (
            side.clone().count(),
            side.map(|var| var.bytes).sum::<usize>(),
        )
    }))
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Model {
    layers: [Vec<Var>; 3],
    fresh_ids: i64,
}

impl Model {
    fn visible(&self, top: usize) -> Vec<Var> {
        let mut visible = Vec::new();
        for var in self.layers[..=top].iter().flatten() {
            put(&mut visible, var.clone());
        }
        visible
    }

    /// By the lowest layer that has the address, and internal ones first.
    fn listed(&self, top: usize) -> Vec<Var> {
        let has = |layer: &[Var], var: &Var| layer.iter().any(|v| v.address == var.address);
        let mut listed = self.visible(top);
        listed.sort_by_key(|var| (self.layers.iter().position(|l| has(l, var)), var.external()));
        listed
    }

    fn store(&mut self, top: usize, address: Option<(i64, u32)>, new: New) -> Answer {
        let Some(address) = address else {
            return Answer::refused("Invalid");
        };
        let (name, bytes, placeholder) = (new.name, new.bytes.index(), new.bytes.0 == 0);
        put(
            &mut self.layers[top],
            Var {
                address,
                name,
                bytes,
                placeholder,
            },
        )
        .answer()
    }

    fn call(&mut self, top: usize, call: Call) -> Answer {
        let visible = self.visible(top);
        let find = |key| visible.iter().find(|var| var.has(key));
        match call {
            Call::Get(key) => find(key).ok_or("NoSuchVariable").answer(),
            Call::Contains(key) => find(key).is_some().answer(),
            Call::ContainsExternal(key) => find(key).is_some_and(Var::external).answer(),
            Call::Put(Key::At(address), new) => self.store(top, Some(address.pair()), new),
            Call::Put(Key::Named(name), new) => self.call(
                top,
                Call::Replace(New {
                    name: Some(name),
                    ..new
                }),
            ),
            Call::PutOutput(new) => self.store(top, new.address.map(Address::pair), new),
            Call::Replace(new) => {
                let bearer = new.name.and_then(|name| find(Key::Named(name)));
                let mut address = bearer
                    .map(|var| var.address)
                    .or(new.address.map(Address::pair));
                if address.is_none() && new.name.is_some() {
                    self.fresh_ids += 1;
                    address = Some((i64::MIN + self.fresh_ids, 0));
                }
                self.store(top, address, new)
            }
            Call::Remove(key) => {
                let remove = |found: &Var| {
                    let own = self.layers[top]
                        .iter()
                        .position(|var| var.address == found.address);
                    own.map(|own| self.layers[top].remove(own))
                        .and(Some(found.clone()))
                        .ok_or("NotLocal")
                };
                find(key).map(remove).answer()
            }
            Call::Variables => self.listed(top).answer(),
            Call::ExternalVariables => Answer::list(visible.iter().filter(|var| var.external())),
            Call::Placeholders => Answer::list(visible.iter().filter(|var| var.placeholder)),
            Call::Len => visible.len().answer(),
            Call::IsEmpty => visible.is_empty().answer(),
            Call::Usage => usage(&visible),
            Call::LayerUsage => {
                Answer::list(self.layers[..=top].iter().rev().map(|layer| usage(layer)))
            }
        }
    }
}

impl Reference for Model {
    type Setup = ();
    type Op = Op;

    fn new((): &()) -> Self {
        Self::default()
    }

    fn step(&mut self, op: &Op, _: &mut Vec<Answer>) -> Option<Answer> {
        Some(match *op {
            Op::On(layer, call) | Op::OnToo(layer, call) => self.call(layer.index(), call),
            Op::Put(layer, key, new) => self.call(layer.index(), Call::Put(key, new)),
            Op::OnClone(layer, call) => {
                let mut clone = self.clone();
                Answer::list([call, Call::Variables].map(|call| clone.call(layer.index(), call)))
            }
        })
    }

    fn inspection() -> Vec<Op> {
        Layer::all()
            .map(|layer| Op::On(layer, Call::Variables))
            .collect()
    }
}

pub struct Real(Arc<VariableSpace>, [Arc<VariableProxy>; 2]);

impl ToAnswer for Variable {
    fn answer(&self) -> Answer {
        show(
            self.address().unwrap(),
            self.name(),
            self.nbytes(),
            self.is_placeholder(),
        )
    }
}

impl ToAnswer for Usage {
    fn answer(&self) -> Answer {
        let external = (self.external_entries, self.external_bytes);
        (external, (self.internal_entries, self.internal_bytes)).answer()
    }
}

impl New {
    fn variable(self) -> Variable {
        let variable = match self.bytes.index() {
            0 => Variable::placeholder(),
            bytes => Variable::new(Array1::<u8>::zeros(bytes).into()),
        };
        let variable = variable.named(&self.name.map(Name::name).unwrap_or_default());
        match self.address.map(Address::pair) {
            Some((id, index)) => variable.at(id, index),
            None => variable,
        }
    }
}

fn keyed<R: ToAnswer>(key: Key, call: impl FnOnce(VariableKey<'_>) -> R) -> Answer {
    match key {
        Key::At(address) => call(address.pair().into()).answer(),
        Key::Named(name) => call((&name.name()).into()).answer(),
    }
}

fn perform(layer: &impl Variables, call: Call) -> Answer {
    match call {
        Call::Get(key) => keyed(key, |key| layer.get(key)),
        Call::Contains(key) => keyed(key, |key| layer.contains(key)),
        Call::ContainsExternal(key) => keyed(key, |key| layer.contains_external(key)),
        Call::Put(key, new) => keyed(key, |key| layer.put(key, new.variable())),
        Call::PutOutput(new) => layer.put_output(new.variable()).answer(),
        Call::Replace(new) => layer.replace(new.variable()).answer(),
        Call::Remove(key) => keyed(key, |key| layer.remove(key)),
        Call::Variables => layer.variables().answer(),
        Call::ExternalVariables => layer.external_variables().answer(),
        Call::Placeholders => layer.placeholders().answer(),
        Call::Len => layer.len().answer(),
        Call::IsEmpty => layer.is_empty().answer(),
        Call::Usage => layer.usage().answer(),
        Call::LayerUsage => layer.layer_usage().answer(),
    }
}

fn perform_and_list(clone: impl Variables, call: Call) -> Answer {
    Answer::list([call, Call::Variables].map(|call| perform(&clone, call)))
}

impl Subject for Real {
    type Model = Model;

    fn new((): &()) -> Self {
        let space = Arc::new(VariableSpace::new());
        let lower = Arc::new(VariableProxy::new(space.clone()));
        Self(space, [lower.clone(), Arc::new(VariableProxy::new(lower))])
    }

    fn apply(&self, op: &Op) -> Answer {
        let proxy = |layer: Layer| &*self.1[layer.index() - 1];
        match *op {
            Op::On(Pick(0), call) | Op::OnToo(Pick(0), call) => perform(&*self.0, call),
            Op::On(layer, call) | Op::OnToo(layer, call) => perform(proxy(layer), call),
            Op::Put(layer, key, new) => self.apply(&Op::On(layer, Call::Put(key, new))),
            Op::OnClone(Pick(0), call) => perform_and_list(VariableSpace::clone(&self.0), call),
            Op::OnClone(layer, call) => perform_and_list(proxy(layer).clone(), call),
        }
    }
}
