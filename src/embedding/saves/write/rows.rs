//! Writes the tables' rows, or those that have changed. A file has consecutive shards of consecutive tables, so
//! small tables share one, and a large table has several.

use std::ops::Range;

use bytemuck::cast_slice;

use crate::checkpoint::fault::{Fallible, Fault};
use crate::checkpoint::format::streamed::{Appender, Fill, Streamed};
use crate::embedding::admission::WAITING_WORDS;
use crate::embedding::state::{State, TableState};
use crate::embedding::table::Table;
use crate::embedding::versions::{KeptView, Row, View, shard_of};
use crate::error::Error;
use crate::rows::kernel::prefetch;
use crate::tensor::DType;

/// A file ends with the shard that brings it to this part of the store's ids, or to `LEAST_IDS` if that is
/// more. Its list of rows is most of the memory that a save needs.
const SHARE: usize = 16;
const LEAST_IDS: usize = if cfg!(fuzzing) { 4 } else { 1 << 16 };

/// How many rows ahead of the one that is being copied are prefetched.
const LOOKAHEAD: usize = 12;

/// What one file has of one table. Each list is sorted by shard and then by id.
pub(super) struct PartRows<'a> {
    pub(super) table: &'a Table,
    pub(super) shards: Range<usize>,
    pub(super) rows: Vec<(u64, Row<'a>)>,
    waiting: Vec<(u64, Row<'a>)>,
    pub(super) removed: Vec<u64>,
}

impl<'a> PartRows<'a> {
    fn new(table: &'a Table, shard: usize) -> Self {
        let (rows, waiting, removed) = Default::default();
        Self {
            table,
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

/// Calls `write` with the parts of each file. For a table's number, `base` gives the step that its delta rests on,
/// which the table's log reaches, or nothing if all of its rows are to be written.
pub(super) fn for_each_file(
    state: &State,
    base: impl Fn(usize) -> Option<u64>,
    mut write: impl FnMut(&[PartRows<'_>]) -> Fallible<()>,
) -> Fallible<()> {
    let ids: usize = state
        .tables
        .iter()
        .map(|table| table.stats.rows + table.stats.waiting)
        .sum();
    let (enough, owned) = (LEAST_IDS.max(ids / SHARE), state.placement.shards());
    let maps = state
        .tables
        .iter()
        .map(|TableState { table, .. }| [&table.0.rows, &table.0.waiting]);
    let views = Vec::from_iter(maps.map(|maps| maps.map(|map| KeptView::new(map, &state.lease))));

    // The parts that the next file has so far, and their number of ids.
    let (mut file, mut ids) = (Vec::new(), 0);
    for (
        TableState {
            table, removals, ..
        },
        [rows, waiting],
    ) in state.tables.iter().zip(&views)
    {
        let (rows, waiting, base) = (rows.view(), waiting.view(), base(table.0.number));
        let logged = base.map(|step| removals.since(step).expect("the log reaches it"));
        let mut removed = Vec::from_iter(
            logged
                .into_iter()
                .flatten()
                .filter(|&id| rows.get(id).is_none()),
        );
        removed.sort_unstable_by_key(|&id| (shard_of(id), id));
        removed.dedup();
        let mut removed = removed.into_iter().peekable();

        let mut part = PartRows::new(table, owned.start);
        for shard in owned.clone() {
            append(rows, shard, base.unwrap_or(0), &mut part.rows)?;
            append(waiting, shard, base.unwrap_or(0), &mut part.waiting)?;
            part.removed.extend(std::iter::from_fn(|| {
                removed.next_if(|&id| shard_of(id) == shard)
            }));
            part.shards.end = shard + 1;
            if ids + part.ids() >= enough {
                file.push(std::mem::replace(
                    &mut part,
                    PartRows::new(table, shard + 1),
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

fn append<'a>(
    view: View<'a>,
    shard: usize,
    since: u64,
    list: &mut Vec<(u64, Row<'a>)>,
) -> Fallible<()> {
    let start = list.len();
    let appended = view.try_for_each_since(shard, since, |id, row| {
        list.try_reserve(1).map(|()| list.push((id, row)))
    });
    appended.map_err(|_| Fault::Complete(Error::out_of_memory("a save's list of rows")))?;
    list[start..].sort_unstable_by_key(|&(id, _)| id);
    Ok(())
}

impl<'a> PartRows<'a> {
    /// The part's tensors, whose names start with the table's number.
    pub(super) fn tensors(&'a self) -> [Streamed<'a>; 9] {
        let (format, dtype) = (&self.table.0.format, self.table.0.config.dtype);
        let (rows, waiting, removed) = (&self.rows[..], &self.waiting[..], &self.removed[..]);
        let tensor = |name, dtype, shape: &[usize], fill: Fill<'a>| Streamed {
            name: format!("{}.{name}", self.table.0.number),
            dtype,
            shape: shape.into(),
            fill,
        };
        let ids = |rows| -> Fill<'a> { Box::new(move |out| numbers(rows, out, |id, _| id)) };
        let steps =
            |rows| -> Fill<'a> { Box::new(move |out| numbers(rows, out, |_, row| row.made)) };
        let each = |rows, range: Range<usize>| -> Fill<'a> {
            Box::new(move |out| bytes(rows, out, range.clone()))
        };
        [
            tensor("ids", DType::U64, &[rows.len()], ids(rows)),
            tensor(
                "removed",
                DType::U64,
                &[removed.len()],
                Box::new(|out| Ok(out.append(removed)?)),
            ),
            tensor("steps", DType::U64, &[rows.len()], steps(rows)),
            tensor(
                "weights",
                dtype,
                &[rows.len(), format.dim],
                each(rows, format.weight_bytes()),
            ),
            tensor(
                "state",
                DType::F32,
                &[rows.len(), format.state.len()],
                each(rows, format.state_bytes()),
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
                each(waiting, 0..4),
            ),
            tensor(
                "waiting.classes",
                DType::U32,
                &[waiting.len()],
                each(waiting, 4..8),
            ),
        ]
    }
}

fn numbers(
    rows: &[(u64, Row<'_>)],
    out: &mut Appender<'_>,
    number: impl Fn(u64, Row<'_>) -> u64,
) -> Fallible<()> {
    Ok(rows
        .iter()
        .try_for_each(|&(id, row)| out.append(&[number(id, row)]))?)
}

/// Appends the same `range` of each row's bytes.
fn bytes(rows: &[(u64, Row<'_>)], out: &mut Appender<'_>, range: Range<usize>) -> Fallible<()> {
    let of =
        |position: usize| Some(&cast_slice::<_, u8>(rows.get(position)?.1.words)[range.clone()]);
    for position in (0..rows.len()).take_while(|_| !range.is_empty()) {
        of(position + LOOKAHEAD).inspect(|later| prefetch(later));
        out.append(of(position).unwrap_or_default())?;
    }
    Ok(())
}

/// The bytes of the tensors that a full save of the table would have.
pub(super) fn full_bytes(TableState { table, stats, .. }: &TableState) -> u64 {
    let (format, id_and_step) = (&table.0.format, 2 * size_of::<u64>());
    let row = id_and_step + format.weight_bytes().len() + format.state_bytes().len();
    (stats.rows * row + stats.waiting * (id_and_step + WAITING_WORDS * size_of::<u32>())) as u64
}
