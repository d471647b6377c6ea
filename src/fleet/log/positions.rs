//! Translates between cursors in the fleet's log and positions in this process's tag table.

use std::collections::VecDeque;

use crate::cache::record::Position;
use crate::fleet::redis::log::{Cursor, RETAINED};

#[derive(Default)]
pub struct Positions {
    /// The last record that was applied.
    pub seen: Cursor,
    /// The local position after each record up to `seen`, with no holes.
    applied: VecDeque<Position>,
}

impl Positions {
    /// Forgets all that came before `cursor`.
    pub fn restart(&mut self, cursor: Cursor, position: Position) {
        *self = Positions { seen: cursor, applied: [position].into() };
    }

    pub fn advance(&mut self, position: Position) {
        if self.applied.len() > RETAINED {
            self.applied.pop_front();
        }
        self.applied.push_back(position);
        self.seen.sequence += 1;
    }

    /// A cursor that is ahead of `seen` counts as `seen`, which can only cause a needless refetch.
    pub fn position_of(&self, cursor: Cursor) -> Option<Position> {
        let back = usize::try_from(self.seen.sequence.saturating_sub(cursor.sequence)).ok()?;
        self.applied.iter().nth_back(back).copied().filter(|_| cursor.epoch == self.seen.epoch)
    }

    /// The last record that had been applied at `position`.
    pub fn cursor_at(&self, position: Position) -> Option<Cursor> {
        let later = self.applied.len() - self.applied.partition_point(|applied| *applied <= position);
        (later < self.applied.len()).then(|| Cursor { sequence: self.seen.sequence - later as u64, ..self.seen })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_remembered_has_a_place() {
        let (mut positions, at) = (Positions::default(), |sequence| Cursor { epoch: 7, sequence });
        assert_eq!((positions.position_of(Cursor::default()), positions.cursor_at(Position(9))), (None, None));
        positions.restart(at(10), Position(3));
        positions.advance(Position(5));
        let found = [9, 10, 11, 12].map(|sequence| positions.position_of(at(sequence)));
        assert_eq!(found, [None, Some(Position(3)), Some(Position(5)), Some(Position(5))]);
        assert_eq!(positions.position_of(Cursor { epoch: 8, sequence: 11 }), None);
        let found = [2, 3, 4, 5].map(|position| positions.cursor_at(Position(position)));
        assert_eq!(found, [None, Some(at(10)), Some(at(10)), Some(at(11))]);
        (0..RETAINED as u64).for_each(|n| positions.advance(Position(6 + n)));
        assert_eq!([10, 11].map(|sequence| positions.position_of(at(sequence))), [None, Some(Position(5))]);
    }
}
