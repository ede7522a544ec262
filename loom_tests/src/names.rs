//! Names that give the map a wanted shape.
//!
//! A loom build has fixed 4-bit hashes, but which names collide is up to the hasher's version. So
//! this asks the map: a lookup takes extra steps in a bucket, and none to walk a branch.

use std::cell::Cell;
use std::rc::Rc;

use tensorhold::model::{self, Loads, Mode, Reclaimer};
use tensorhold::ndarray::arr0;
use tensorhold::{ConcurrentHolder, Holder};

use crate::Model;

/// A name with the same hash as `name`, so that the two share a bucket. Call it outside a model.
pub fn colliding_name(name: &'static str) -> String {
    let found = candidates().find(|other| collide(name, other));
    found.expect("one name in 16 collides")
}

/// Names whose hashes differ from that of `name`, which they put below a branch. Call it outside a
/// model.
pub fn neighbouring_names<const N: usize>(name: &'static str) -> [String; N] {
    let mut found = candidates().filter(|other| !collide(name, other));
    std::array::from_fn(|_| found.next().expect("15 names in 16 do not collide"))
}

fn candidates() -> impl Iterator<Item = String> {
    (0..1000).map(|number| format!("n{number}"))
}

fn collide(name: &'static str, other: &str) -> bool {
    let other = other.to_owned();
    let mode = Mode {
        reclaimer: Reclaimer::Prompt,
        loads: Loads::Plain,
    };
    let (answers, _) = Model::unbounded(1).explore(mode, move |_| {
        let steps = Rc::new(Cell::new(0));
        let counter = steps.clone();
        model::set_step_hook(move |_| counter.update(|steps| steps + 1));

        let holder = ConcurrentHolder::new();
        let [alone, together] = [name, &other].map(|added| {
            holder.set(added, arr0(0).into()).unwrap();
            steps.set(0);
            assert!(holder.contains(name));
            steps.get()
        });
        together > alone
    });
    answers.contains(&true)
}
