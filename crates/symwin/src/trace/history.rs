//! The last calls of a few ranks side by side, for the end of an error's message.

use std::collections::BTreeMap;

use super::entry::{Entry, Role};
use crate::base::listed;

const ROWS: usize = 6;
/// Enough calls of a rank to fill the rows, so that none shows what came before them.
pub(crate) const DEPTH: usize = ROWS + 2;
pub(crate) const MOST_COLUMNS: usize = 3;

/// Each column has a heading and calls. Collectives are put in line by their numbers, with each
/// rank's other calls between them. It is empty if there is only one row to show.
pub(crate) fn side_by_side(columns: &[(String, Vec<Entry>)]) -> String {
    // Where a rank's entries may begin in the middle of such a stretch, it is lined up by its end.
    let is_cut = |number| {
        let mut firsts = columns.iter().filter(|(_, it)| it.len() >= DEPTH).map(|(_, it)| it[0]);
        firsts.any(|first| first.number == number && first.role != Role::Collective)
    };
    let mut rows = BTreeMap::new();
    for (column, (_, calls)) in columns.iter().enumerate() {
        for stretch in calls.chunk_by(|a, b| a.number == b.number && b.role != Role::Collective) {
            let (number, is_headed) = (stretch[0].number, stretch[0].role == Role::Collective);
            for (index, call) in stretch.iter().enumerate() {
                let after = match call.role {
                    Role::Collective => 0,
                    _ if is_cut(number) => usize::MAX - (stretch.len() - index),
                    _ => index + usize::from(!is_headed),
                };
                let row = rows.entry((number, after));
                row.or_insert_with(|| vec!["-".into(); columns.len()])[column] = call.to_string();
            }
        }
    }
    if rows.len() < 2 || columns.len() < 2 {
        return String::new();
    }
    let headings = columns.iter().map(|(heading, _)| heading.clone());
    let mut lines = vec![Vec::from_iter(["call".into()].into_iter().chain(headings))];
    let first = rows.len().saturating_sub(ROWS);
    lines.extend(rows.into_iter().skip(first).map(|((number, after), cells)| {
        [vec![if after == 0 { format!("#{number}") } else { String::new() }], cells].concat()
    }));
    let width = |column: usize| lines.iter().map(|line| line[column].len()).max().unwrap_or(0);
    let line = |line: &Vec<String>| {
        let cells = line.iter().enumerate().map(|(i, cell)| format!("  {cell:0$}", width(i)));
        format!("\n{}", cells.collect::<String>().trim_end())
    };
    lines.iter().map(line).collect()
}

/// For ranks that brought these packed `signatures` to collective `number`. Every earlier collective
/// was compared, so this rank's `calls` tell the others' too.
pub(crate) fn of_mismatch(
    mut calls: Vec<Entry>,
    number: u64,
    signatures: &[u64],
    names: impl Fn(&[usize]) -> String,
) -> String {
    calls.retain(|call| call.role == Role::Collective);
    // Replays of a graph take numbers that the host does not see.
    let is_it = |call: &Entry| call.number == number && signatures.contains(&call.signature);
    let Some(at) = calls.iter().position(is_it) else { return String::new() };
    let mut camps = BTreeMap::<_, Vec<_>>::new();
    signatures.iter().enumerate().for_each(|(rank, &it)| camps.entry(it).or_default().push(rank));
    let mut camps = Vec::from_iter(camps);
    camps.sort_by_key(|(_, ranks)| ranks[0]);
    let column = |(signature, ranks): &(u64, Vec<usize>)| {
        let earlier = &calls[at.saturating_sub(ROWS)..at];
        (listed(ranks), [earlier, &[Entry { signature: *signature, ..calls[at] }]].concat())
    };
    let table = side_by_side(&Vec::from_iter(camps.iter().take(MOST_COLUMNS).map(column)));
    // One has skipped a call if its own has come right after that one before, at the same point.
    let has_skipped = |skipped: u64, own: u64| {
        calls[..at].windows(3).any(|three| {
            three.iter().map(|it| it.signature).eq([calls[at - 1].signature, skipped, own])
        })
    };
    let skip = match &camps[..] {
        [a, b] if has_skipped(a.0, b.0) != has_skipped(b.0, a.0) => {
            let (other, skipper) = if has_skipped(a.0, b.0) { (a, b) } else { (b, a) };
            let skipped = Entry { signature: other.0, ..calls[at] };
            format!(". It seems that {} skipped {skipped}", names(&skipper.1))
        }
        _ => String::new(),
    };
    skip + &table
}
