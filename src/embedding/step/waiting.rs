//! Admission: counts the occurrences of ids that have no row, and admits those whose count has
//! reached `admit_after`. The counts are kept in a second map, of *waiting* ids.

use super::gather::Gathered;
use super::inputs::Source;
use crate::embedding::policy::admission::{draw_class, word_of};
use crate::embedding::versions::{Editor, Heads};
use crate::error::Result;
use crate::rows::room;

const WHAT: &str = "a step's waiting ids";

/// The scratch memory for admission.
#[derive(Default)]
pub(super) struct Admission {
    /// The positions of the gathered ids that have no row.
    unknown: Vec<u32>,
    /// Those ids, for searching the map of waiting ids.
    counted: Heads,
    /// The ids that are admitted in this step.
    admitted: Heads,
    /// For each id in `unknown`, its occurrences so far, and the word that holds its class in the
    /// order of eviction.
    counts: Vec<[u32; 2]>,
}

impl Admission {
    /// Adds this step's occurrences to the counts in `waiting`. Ids that must go on waiting are
    /// taken out of `gathered`, and admitted ids are taken out of `waiting`. The heads in
    /// `gathered` must be up to date.
    pub(super) fn admit(
        &mut self,
        gathered: &mut Gathered,
        sources: &[Source<'_>],
        waiting: &mut Editor<'_>,
        admit_after: u32,
    ) -> Result<()> {
        let Self {
            unknown,
            counted,
            admitted,
            counts,
        } = self;
        let Gathered { heads, lists, .. } = &*gathered;
        unknown.clear();
        (0..heads.len())
            .filter(|&position| !heads.has_row(position))
            .try_for_each(|position| room::push(unknown, position as u32, WHAT))?;
        if unknown.is_empty() {
            return Ok(());
        }
        counted.set(
            unknown
                .iter()
                .map(|&position| heads.ids()[position as usize]),
        )?;
        waiting.refresh(counted)?;
        let count = |(number, &position): (usize, &u32)| {
            let occurrences = lists.occurrences(sources, position as usize);
            match waiting.row(counted, number) {
                Some(row) => [row.extra.saturating_add(occurrences), row.words[0]],
                None => [
                    occurrences,
                    word_of(draw_class(waiting.step(), counted.ids()[number])),
                ],
            }
        };
        counts.clear();
        room::extend(counts, unknown.iter().enumerate().map(count), WHAT)?;

        let waits = |number: usize| counts[number][0] < admit_after;
        let mut next = 0;
        gathered.retain(|position| {
            let is_unknown = unknown.get(next) == Some(&(position as u32));
            next += usize::from(is_unknown);
            !is_unknown || !waits(next - 1)
        });
        admitted.copy_from(counted, 0..counted.len())?;
        admitted.retain(|number| !waits(number));
        counted.retain(waits);
        waiting.replace_list(counted, |rows| {
            for &[count, class] in counts.iter().filter(|&&[count, _]| count < admit_after) {
                let row = rows.next();
                (*row.extra, row.words[0]) = (count, class);
            }
            Ok(())
        })?;
        waiting.remove(admitted).map(drop)
    }
}
