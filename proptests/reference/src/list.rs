//! A tensor list is a map from positions to items, and the shape of the first item.

use std::collections::BTreeMap;

use arbitrary::Arbitrary;
use tensorhold::ndarray::{ArrayD, Axis};
use tensorhold::{Tensor, TensorList};

use crate::{Answer, Pick, Reference, Subject, ToAnswer, few};

pub type Position = Pick<4>;

/// An array of bytes with this shape, counting up from `first`.
#[derive(Arbitrary, Clone, Debug)]
pub struct Item {
    #[arbitrary(with = few::<_, 2>)]
    pub shape: Vec<Pick<3>>,
    pub first: Pick<8>,
}

impl Item {
    fn array(&self) -> ArrayD<u8> {
        let shape: Vec<_> = self.shape.iter().map(|axis| axis.index()).collect();
        let values = (self.first.0..).take(shape.iter().product()).collect();
        ArrayD::from_shape_vec(shape, values).unwrap()
    }
}

#[derive(Arbitrary, Clone, Debug)]
pub enum Op {
    Write(Position, Item),
    Read(Position),
    Remove(Position),
    Contains(Position),
    Len,
    Bytes,
    NextPosition,
    Unstack(Item, Pick<2>),
    Stack,
    Select(#[arbitrary(with = few::<_, 3>)] Vec<Position>),
    /// Removes from a clone.
    RemoveFromClone(Position),
}

type Refusable<T> = Result<T, &'static str>;

fn show<'a>(shape: &[usize], values: impl IntoIterator<Item = &'a u8>) -> Answer {
    (Answer::list(shape), Answer::list(values)).answer()
}

impl ToAnswer for ArrayD<u8> {
    fn answer(&self) -> Answer {
        show(self.shape(), self)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Model {
    items: BTreeMap<usize, ArrayD<u8>>,
    shape: Option<Vec<usize>>,
    counter: usize,
}

impl Model {
    fn admit(&mut self, item: &[usize]) -> Refusable<()> {
        let shape = self.shape.get_or_insert_with(|| item.to_vec());
        let fits = item.ends_with(shape) && item.len() <= shape.len() + 1;
        fits.then_some(()).ok_or("Invalid")
    }

    fn write(&mut self, position: usize, item: ArrayD<u8>) -> Refusable<Option<ArrayD<u8>>> {
        self.admit(item.shape())?;
        Ok(self.items.insert(position, item))
    }

    fn unstack(&mut self, array: ArrayD<u8>, axis: usize) -> Refusable<()> {
        if axis >= array.ndim() {
            return Err("Invalid");
        }
        self.admit(&[&array.shape()[..axis], &array.shape()[axis + 1..]].concat())?;
        let slices = array.axis_iter(Axis(axis)).map(|slice| slice.to_owned());
        self.items.extend(slices.enumerate());
        Ok(())
    }

    fn join(&self, positions: impl Iterator<Item = usize>) -> Refusable<Answer> {
        let items = positions.map(|position| self.items.get(&position).ok_or("Unwritten"));
        let items = items.collect::<Refusable<Vec<_>>>()?;
        let mut shape = self.shape.clone().unwrap_or_default();
        let count = |item: &&ArrayD<u8>| {
            if item.shape() == shape {
                1
            } else {
                item.shape()[0]
            }
        };
        shape.insert(0, items.iter().map(count).sum());
        Ok(show(&shape, items.into_iter().flatten()))
    }
}

impl Reference for Model {
    type Setup = ();
    type Op = Op;

    fn new((): &()) -> Self {
        Self::default()
    }

    fn step(&mut self, op: &Op, _: &mut Vec<Answer>) -> Option<Answer> {
        Some(match op {
            Op::Write(position, item) => self.write(position.index(), item.array()).answer(),
            Op::Read(position) | Op::RemoveFromClone(position) => self
                .items
                .get(&position.index())
                .ok_or("Unwritten")
                .answer(),
            Op::Remove(position) => self
                .items
                .remove(&position.index())
                .ok_or("Unwritten")
                .answer(),
            Op::Contains(position) => self.items.contains_key(&position.index()).answer(),
            Op::Len => self.items.len().answer(),
            Op::Bytes => self.items.values().flatten().count().answer(),
            Op::NextPosition => {
                self.counter += 1;
                (self.counter - 1).answer()
            }
            Op::Unstack(item, axis) => self.unstack(item.array(), axis.index()).answer(),
            Op::Stack => self.join(0..self.items.len()).answer(),
            Op::Select(positions) => self.join(positions.iter().map(|p| p.index())).answer(),
        })
    }

    fn inspection() -> Vec<Op> {
        Position::all().map(Op::Read).chain([Op::Bytes]).collect()
    }
}

pub struct Real(TensorList);

/// A list that was never written stacks to no elements of another type.
fn shown(tensor: Tensor) -> Answer {
    show(tensor.shape(), tensor.view::<u8>().into_iter().flatten())
}

impl Subject for Real {
    type Model = Model;

    fn new((): &()) -> Self {
        Self(TensorList::new())
    }

    fn apply(&self, op: &Op) -> Answer {
        let list = &self.0;
        match op {
            Op::Write(position, item) => list
                .write(position.index(), item.array().into())
                .map(|old| old.map(shown))
                .answer(),
            Op::Read(position) => list.read(position.index()).map(shown).answer(),
            Op::Remove(position) => list.remove(position.index()).map(shown).answer(),
            Op::Contains(position) => list.contains(position.index()).answer(),
            Op::Len => list.len().answer(),
            Op::Bytes => list.nbytes().answer(),
            Op::NextPosition => list.next_position().answer(),
            Op::Unstack(item, axis) => list.unstack(&item.array().into(), axis.index()).answer(),
            Op::Stack => list.stack().map(shown).answer(),
            Op::Select(positions) => list
                .pick(&Vec::from_iter(positions.iter().map(|p| p.index())))
                .map(shown)
                .answer(),
            Op::RemoveFromClone(position) => {
                list.clone().remove(position.index()).map(shown).answer()
            }
        }
    }
}
