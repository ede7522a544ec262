//! Names that give the map a wanted shape.
//!
//! A loom build has fixed 4-bit hashes and two-way branches, but which names collide is up to the
//! hasher's version. So this searches for them.

use tensorhold_reference::holder::Name;

/// Four of the holder's names.
#[derive(Clone, Copy, Debug)]
pub struct Names {
    /// The name that the models race on.
    pub target: Name,
    /// Has the target's hash, so that the two share a bucket.
    pub colliding: Name,
    /// The first shares a branch with the target, and the second parts from both above it.
    pub neighbours: [Name; 2],
}

impl Names {
    /// The first names that fit.
    pub fn find() -> Self {
        let around = |target| {
            let colliding =
                Name::all().find(|&name| name != target && parting(target, name).is_none())?;
            let others = || Name::all().filter(|&name| parting(target, name).is_some());
            let near = others().min_by_key(|&name| parting(target, name))?;
            let far = others().find(|&name| parting(target, name) > parting(target, near))?;
            Some(Self {
                target,
                colliding,
                neighbours: [near, far],
            })
        };
        Name::all().find_map(around).expect("some of the names fit")
    }
}

/// The highest bit in which two names' hashes differ.
fn parting(a: Name, b: Name) -> Option<u32> {
    let [a, b] = [a, b].map(|name| tensorhold::hash_of(&*name.name()));
    (a ^ b).checked_ilog2()
}
