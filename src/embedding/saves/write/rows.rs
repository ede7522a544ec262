//! Writes a table's rows, or those that have changed, as files of consecutive shards.

use std::ops::Range;

use bytemuck::cast_slice;

use crate::checkpoint::fault::{Fallible, Fault};
use crate::checkpoint::format::streamed::{Appender, Streamed};
use crate::embedding::state::{State, TableState};
use crate::embedding::table::Table;
use crate::embedding::versions::{Row, View, shard_of};
use crate::error::Error;
use crate::rows::kernel::prefetch;
use crate::tensor::DType;

/// A file ends with the shard that brings it to this part of the table's ids, or to `LEAST_IDS` if that is
/// more. Its list of rows is most of the memory that a save needs.
const SHARE: usize = 16;
const LEAST_IDS: usize = if cfg!(fuzzing) { 4 } else { 1 << 16 };

/// How many rows ahead of the one that is being copied are prefetched.
const LOOKAHEAD: usize = 12;

/// One file's ids, each list by shard and then by id.
#[derive(Default)]
pub(super) struct Contents<'a> {
    pub(super) shards: Range<usize>,
    pub(super) rows: Vec<(u64, Row<'a>)>,
    waiting: Vec<(u64, Row<'a>)>,
    pub(super) removed: &'a [u64],
}

/// Calls `write` for each file of a full save, or of a delta on the step `base`, which the table's log reaches.
pub(super) fn for_each_file(
    state: &TableState,
    State {
        lease, placement, ..
    }: &State,
    base: Option<u64>,
    mut write: impl FnMut(&Contents<'_>) -> Fallible<()>,
) -> Fallible<()> {
    let (table, since) = (&state.table.0, base.unwrap_or(0));
    let enough = LEAST_IDS.max((state.stats.rows + state.stats.waiting) / SHARE);
    table.rows.read(lease, |rows| {
        table.waiting.read(lease, |waiting| {
            let logged = base.map(|step| state.removals.since(step).expect("the log reaches it"));
            let mut removed = Vec::from_iter(
                logged
                    .into_iter()
                    .flatten()
                    .filter(|&id| rows.get(id).is_none()),
            );
            removed.sort_unstable_by_key(|&id| (shard_of(id), id));
            removed.dedup();

            let owned = placement.shards();
            let mut file = Contents {
                shards: owned.start..owned.start,
                ..Default::default()
            };
            for shard in owned.clone() {
                append(rows, shard, since, &mut file.rows)?;
                append(waiting, shard, since, &mut file.waiting)?;
                file.shards.end = shard + 1;
                let [start, end] = [file.shards.start, file.shards.end]
                    .map(|bound| removed.partition_point(|&id| shard_of(id) < bound));
                file.removed = &removed[start..end];

                let ids = file.rows.len() + file.waiting.len() + file.removed.len();
                let is_unchanged = base.is_some() && ids == 0;
                if ids >= enough || file.shards.end == owned.end && !is_unchanged {
                    write(&file)?;
                    file.shards.start = file.shards.end;
                    file.rows.clear();
                    file.waiting.clear();
                }
            }
            Ok(())
        })
    })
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

impl Contents<'_> {
    /// Runs `write` on the file's tensors.
    pub(super) fn with_tensors<R>(
        &self,
        table: &Table,
        write: impl FnOnce(&[Streamed<'_>]) -> R,
    ) -> R {
        let (format, dtype) = (&table.0.format, table.0.config.dtype);
        let (rows, waiting) = (&self.rows[..], &self.waiting[..]);
        let tensor = |name, dtype, shape: &[usize], fill| Streamed {
            name,
            dtype,
            shape: shape.into(),
            fill,
        };
        write(&[
            tensor("ids", DType::U64, &[rows.len()], &|out| {
                numbers(rows, out, |id, _| id)
            }),
            tensor("removed", DType::U64, &[self.removed.len()], &|out| {
                Ok(out.append(self.removed)?)
            }),
            tensor(
                "state",
                DType::F32,
                &[rows.len(), format.state.len()],
                &|out| bytes(rows, out, format.state_bytes()),
            ),
            tensor("steps", DType::U64, &[rows.len()], &|out| {
                numbers(rows, out, |_, row| row.made)
            }),
            tensor("waiting.counts", DType::U32, &[waiting.len()], &|out| {
                bytes(waiting, out, 0..size_of::<u32>())
            }),
            tensor("waiting.ids", DType::U64, &[waiting.len()], &|out| {
                numbers(waiting, out, |id, _| id)
            }),
            tensor("waiting.steps", DType::U64, &[waiting.len()], &|out| {
                numbers(waiting, out, |_, row| row.made)
            }),
            tensor("weights", dtype, &[rows.len(), format.dim], &|out| {
                bytes(rows, out, format.weight_bytes())
            }),
        ])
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
    (stats.rows * row + stats.waiting * (id_and_step + size_of::<u32>())) as u64
}
