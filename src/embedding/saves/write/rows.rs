//! Writes the tables' rows: all of them for a full save, and the changed ones for a delta. A file
//! holds consecutive shards of consecutive tables, so small tables share a file, and a large table
//! spans several.

use std::ops::Range;

use bytemuck::{Pod, bytes_of, cast_slice};

use crate::checkpoint::fault::Fallible;
use crate::checkpoint::format::streamed::{Fill, Streamed};
use crate::embedding::state::{State, TableState};
use crate::embedding::versions::{CLASS_SHIFT, Listed, Listing, Row, Step, shard_of};
use crate::rows::kernel::prefetch;
use crate::rows::room;
use crate::tensor::DType;

/// A file ends with the shard that brings it to `1 / SHARE` of the store's ids, or to `LEAST_IDS`
/// if that is more. The list of one file's rows is most of the memory that a save needs.
const SHARE: usize = 16;
const LEAST_IDS: usize = if cfg!(fuzzing) { 4 } else { 1 << 16 };

const WHAT: &str = "a save's list of removed ids";

/// How many rows ahead of the one that is being copied are prefetched.
const LOOKAHEAD: usize = 12;

/// The rows, waiting ids and removed ids of one table that go into one file. Each list is sorted by
/// shard and then by id.
pub(super) struct PartRows<'a> {
    state: &'a TableState,
    /// The table's position in the save.
    pub(super) position: usize,
    pub(super) shards: Range<usize>,
    pub(super) rows: Vec<Listed<'a>>,
    waiting: Vec<Listed<'a>>,
    pub(super) removed: Vec<u64>,
}

impl<'a> PartRows<'a> {
    fn new(state: &'a TableState, position: usize, shard: usize) -> Self {
        let (rows, waiting, removed) = Default::default();
        Self {
            state,
            position,
            shards: shard..shard,
            rows,
            waiting,
            removed,
        }
    }

    fn ids(&self) -> usize {
        self.rows.len() + self.waiting.len() + self.removed.len()
    }
}

/// Divides the rows into files, and calls `write` with the parts of each file.
///
/// `base` maps a table's number to the step that its delta is based on, or to `None` if all of its
/// rows are to be written. The table's log of removals must reach back to that step.
pub(super) fn for_each_file(
    state: &State,
    base: impl Fn(usize) -> Option<Step>,
    mut write: impl FnMut(&[PartRows<'_>]) -> Fallible<()>,
) -> Fallible<()> {
    let ids: usize = state
        .tables
        .iter()
        .map(|table| table.progress.stats.rows + table.progress.stats.waiting)
        .sum();
    let (enough, owned) = (LEAST_IDS.max(ids / SHARE), state.placement.shards());
    // The parts that the next file has so far, and their number of ids.
    let (mut file, mut ids) = (Vec::new(), 0);
    for (position, table) in state.tables.iter().enumerate() {
        let (storage, base) = (&table.storage, base(table.table.0.number));
        let (view, mut removed) = (storage.rows.at(&state.lease), Vec::new());
        let logged = base.map(|step| {
            table
                .progress
                .removals
                .since(step)
                .expect("the log reaches it")
        });
        for id in logged
            .into_iter()
            .flatten()
            .filter(|&id| view.get(id).is_none())
        {
            room::push(&mut removed, id, WHAT)?;
        }
        removed.sort_unstable_by_key(|&id| (shard_of(id), id));
        removed.dedup();
        let mut removed = &removed[..];

        let mut rows = Listing::since(view, base.unwrap_or(Step::ZERO))?;
        let waiting = storage
            .waiting
            .as_ref()
            .map(|map| Listing::since(map.at(&state.lease), base.unwrap_or(Step::ZERO)));
        let (mut waiting, mut part) = (
            waiting.transpose()?,
            PartRows::new(table, position, owned.start),
        );
        for shard in owned.clone() {
            rows.take(shard, &mut part.rows)?;
            waiting
                .as_mut()
                .map(|waiting| waiting.take(shard, &mut part.waiting))
                .transpose()?;
            let end = removed.partition_point(|&id| shard_of(id) == shard);
            room::extend(
                &mut part.removed,
                removed.split_off(..end).unwrap_or_default().iter().copied(),
                WHAT,
            )?;
            part.shards.end = shard + 1;
            if ids + part.ids() >= enough {
                file.push(std::mem::replace(
                    &mut part,
                    PartRows::new(table, position, shard + 1),
                ));
                write(&file)?;
                (file, ids) = (Vec::new(), 0);
            }
        }
        if part.ids() > 0 {
            ids += part.ids();
            file.push(part);
        }
    }
    if file.is_empty() {
        Ok(())
    } else {
        write(&file)
    }
}

impl<'a> PartRows<'a> {
    /// The part's tensors, whose names start with the table's position.
    pub(super) fn tensors(&'a self) -> impl Iterator<Item = Streamed<'a>> {
        let (format, dtype) = (
            &self.state.storage.setup.format,
            self.state.storage.setup.config.dtype,
        );
        let (rows, waiting, removed) = (&self.rows[..], &self.waiting[..], &self.removed[..]);
        let tensor = |name, dtype, shape: &[usize], fill: Fill<'a>| Streamed {
            name: format!("{}.{name}", self.position),
            dtype,
            shape: shape.into(),
            fill,
        };
        let ids = |rows| numbers(rows, |listed| listed.id);
        let steps = |rows| numbers(rows, |listed| listed.made.get());
        let weights = bytes(rows, |row| &cast_slice(row.words)[..format.weight_bytes()]);
        let counts = bytes(rows, |row| bytes_of(&row.words[format.words - 1]));
        let counts = format
            .has_count
            .then(|| tensor("counts", DType::U32, &[rows.len()], counts));
        [
            tensor("ids", DType::U64, &[rows.len()], ids(rows)),
            tensor(
                "removed",
                DType::U64,
                &[removed.len()],
                Box::new(|out| Ok(out.append(removed)?)),
            ),
            tensor("steps", DType::U64, &[rows.len()], steps(rows)),
            tensor("weights", dtype, &[rows.len(), format.dim], weights),
            tensor(
                "state",
                DType::F32,
                &[rows.len(), format.state],
                bytes(rows, |row| cast_slice(format.split(row).1)),
            ),
            tensor("waiting.ids", DType::U64, &[waiting.len()], ids(waiting)),
            tensor(
                "waiting.steps",
                DType::U64,
                &[waiting.len()],
                steps(waiting),
            ),
            tensor(
                "waiting.counts",
                DType::U32,
                &[waiting.len()],
                bytes(waiting, |row| bytes_of(row.extra)),
            ),
            tensor(
                "waiting.classes",
                DType::U32,
                &[waiting.len()],
                numbers(waiting, |listed| listed.row.words[0] >> CLASS_SHIFT),
            ),
        ]
        .into_iter()
        .chain(counts)
    }
}

/// Makes a function that appends one `number` for each of `rows` to a tensor.
fn numbers<'a, N: Pod>(rows: &'a [Listed<'a>], number: fn(&Listed<'_>) -> N) -> Fill<'a> {
    Box::new(move |out| {
        Ok(rows
            .iter()
            .try_for_each(|listed| out.append(&[number(listed)]))?)
    })
}

/// Makes a function that appends one slice of each row, chosen by `part`, to a tensor.
fn bytes<'a>(rows: &'a [Listed<'a>], part: impl Fn(Row<'a>) -> &'a [u8] + 'a) -> Fill<'a> {
    Box::new(move |out| {
        for (position, listed) in rows
            .iter()
            .enumerate()
            .take_while(|(_, listed)| !part(listed.row).is_empty())
        {
            rows.get(position + LOOKAHEAD)
                .inspect(|later| prefetch(part(later.row)));
            out.append(part(listed.row))?;
        }
        Ok(())
    })
}

/// The total size of the tensors that a full save of the table would write.
pub(super) fn full_bytes(
    TableState {
        storage, progress, ..
    }: &TableState,
) -> u64 {
    let (format, id_and_step) = (&storage.setup.format, 2 * size_of::<u64>());
    let row = id_and_step
        + format.weight_bytes()
        + (format.state + usize::from(format.has_count)) * size_of::<f32>();
    (progress.stats.rows * row + progress.stats.waiting * (id_and_step + 2 * size_of::<u32>()))
        as u64
}
