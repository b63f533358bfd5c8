//! The screen: totals and rates, and under them the part of the connections that fits.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::net::SocketAddr;
use std::time::Instant;

use ratatui::Frame;
use ratatui::crossterm::event::KeyCode;
use ratatui::layout::{Constraint, Layout, Rect};
use ratatui::style::Stylize;
use ratatui::text::{Line, Text};
use ratatui::widgets::{Paragraph, Row, Table, Wrap};

use tasio_queues::stats::Moved;
use tasio_service::Error;

use crate::names::{printable, short};
use crate::snapshot::{ConnectionRow, Snapshot};

const ORDERS: [&str; 5] = ["process", "retransmissions", "round-trip time", "queued bytes", "messages"];

/// Each column's head and width. A narrow screen has only the local port, and no state or queues.
const NARROW: [(&str, u16); 9] = [
    ("PID", 7),
    ("PROCESS", 11),
    ("PORT", 5),
    ("REMOTE", 21),
    ("PATH", 8),
    ("MSG/S", 5),
    ("BIT/S", 5),
    ("RTT", 6),
    ("RETR", 4),
];
const WIDE: [(&str, u16); 12] = [
    ("PID", 7),
    ("PROCESS", 15),
    ("LOCAL", 21),
    ("REMOTE", 21),
    ("STATE", 11),
    ("PATH", 8),
    ("MSG/S", 5),
    ("BIT/S", 5),
    ("RTT", 6),
    ("RETR", 4),
    ("UNREAD", 6),
    ("UNACKED", 7),
];

#[derive(Default)]
pub(super) struct TopView {
    now: Snapshot,
    taken: Option<Instant>,
    /// The snapshot before, with the seconds between the two.
    before: Option<(Snapshot, f64)>,
    /// What each connection had moved in that one.
    moved_before: HashMap<(Option<u32>, SocketAddr, SocketAddr), Moved>,
    /// The error with which the last refresh failed.
    failure: Option<String>,
    order: usize,
    first_row: usize,
    /// How many rows fitted the last time.
    rows: usize,
}

/// An address that is too long keeps its end, where the port is.
fn tail(text: String, width: u16) -> String {
    match text.len().checked_sub(width.into()) {
        Some(excess @ 1..) => format!("…{}", &text[excess + 1..]),
        _ => text,
    }
}

impl TopView {
    pub(super) fn update(&mut self, refresh: Result<(Snapshot, Instant), Error>) {
        let (snapshot, time) = match refresh {
            Ok(refresh) => refresh,
            Err(error) => {
                return *self =
                    Self { failure: Some(error.to_string()), order: self.order, ..Self::default() };
            }
        };
        let before = std::mem::replace(&mut self.now, snapshot);
        let then = self.taken.replace(time).filter(|_| before.total("pid") == self.now.total("pid"));
        self.moved_before = before
            .open_connections
            .iter()
            .map(|it| ((it.owner.pid, it.local, it.remote), it.moved))
            .collect();
        self.before = then.map(|then| (before, (time - then).as_secs_f64()));
        self.failure = None;
        self.sort();
    }

    fn gained(&self, found: &ConnectionRow) -> Moved {
        let before = self.moved_before.get(&(found.owner.pid, found.local, found.remote));
        before.map_or(Moved::default(), |&before| found.moved.since(before))
    }

    fn sort(&mut self) {
        let mut connections = std::mem::take(&mut self.now.open_connections);
        let weight = |found: &ConnectionRow| match self.order {
            0 => 0,
            1 => found.retransmissions.into(),
            2 => found.rtt_us.unwrap_or(0).into(),
            3 => found.unread.saturating_add(found.unacknowledged).into(),
            _ => self.gained(found).messages(),
        };
        let key =
            |found: &ConnectionRow| (Reverse(weight(found)), found.owner.pid, found.local, found.remote);
        connections.sort_by_cached_key(key);
        self.now.open_connections = connections;
    }

    pub(super) fn press(&mut self, key: KeyCode) {
        self.first_row = match key {
            KeyCode::Up | KeyCode::Char('k') => self.first_row.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => self.first_row + 1,
            KeyCode::PageUp => self.first_row.saturating_sub(self.rows),
            KeyCode::PageDown | KeyCode::Char(' ') => self.first_row + self.rows,
            KeyCode::Home | KeyCode::Char('g') => 0,
            KeyCode::End | KeyCode::Char('G') => self.now.open_connections.len(),
            KeyCode::Char('s') => {
                self.order = (self.order + 1) % ORDERS.len();
                self.sort();
                0
            }
            _ => self.first_row,
        };
    }

    /// The sum of these totals in each second, times `scale`.
    fn rate(&self, paths: &[&str], scale: f64) -> String {
        let gained = |path: &&str| {
            Some(self.now.count(path).saturating_sub(self.before.as_ref()?.0.count(path)) as f64)
        };
        self.per_second(paths.iter().filter_map(gained).sum::<f64>() * scale)
    }

    fn per_second(&self, gained: f64) -> String {
        self.before.as_ref().map_or("-".into(), |(_, seconds)| short(gained / seconds))
    }

    /// The most frequent first, as the line may be cut.
    fn reasons(&self, path: &str) -> String {
        let mut counts = Vec::from_iter(self.now.counts(path));
        counts.sort_by_key(|&(_, count)| Reverse(count));
        let named =
            counts.iter().map(|&(name, count)| format!("{} {}", printable(name), short(count as f64)));
        if counts.is_empty() { "none".into() } else { Vec::from_iter(named).join(", ") }
    }

    fn heading(&self) -> Text<'static> {
        let now = &self.now;
        let rate = |path| self.rate(&[path], 1.0);
        let bits = |path| self.rate(&[path], 8.0);
        let device = printable(now.total("device").as_str().unwrap_or("no device"));
        let states = [("draining", ", draining"), ("switched_off", ", switched off")];
        let state = states.into_iter().filter(|(path, _)| *now.total(path) == true).map(|(_, words)| words);
        let state = String::from_iter(state);
        let busy = String::from_iter(now.busy().map(|busy| format!(" {:.0}%", busy * 100.0)));
        let opened = self.rate(
            &[
                "connections.accepted",
                "connections.connected",
                "connections.spliced",
                "connections.taken_over",
            ],
            1.0,
        );
        let [pid, clients, listeners, sockets, active, threads] =
            ["pid", "clients", "listeners", "sockets", "cores.active", "cores.threads"]
                .map(|path| now.count(path));
        let mut lines = vec![
            Line::from(format!("tasio {pid}{state}, on {device}")).bold(),
            format!("clients {clients}   listeners {listeners}   sockets {sockets}   opened {opened}/s   cores {active} of {threads}{busy}").into(),
            format!(
                "programs: in {}bit/s {} msg/s   out {}bit/s {} msg/s",
                bits("traffic.bytes_received"), rate("traffic.messages_received"), bits("traffic.bytes_sent"),
                rate("traffic.messages_sent"),
            ).into(),
            format!(
                "service: in {}bit/s {} seg/s   out {}bit/s {} seg/s   retransmitted {}/s",
                bits("tcp.bytes_received"), rate("tcp.segments_received"), bits("tcp.bytes_sent"),
                rate("tcp.segments_sent"), rate("tcp.retransmissions"),
            ).into(),
            format!("drops: {}", self.reasons("drops")).into(),
            format!("fallbacks: {}", self.reasons("fallbacks")).into(),
        ];
        let warnings =
            now.total("warnings").as_array().into_iter().flatten().filter_map(|warning| warning.as_str());
        lines.extend(warnings.map(|warning| Line::from(format!("warning: {}", printable(warning))).bold()));
        lines.into()
    }

    pub(super) fn draw(&mut self, frame: &mut Frame<'_>) {
        if let Some(failure) = &self.failure {
            let text = Paragraph::new(format!("{}\n\nWaiting for it. q quits.", printable(failure)));
            return frame.render_widget(text.wrap(Wrap::default()), frame.area());
        }
        let heading = self.heading();
        let height = heading.height().try_into().unwrap_or(0);
        let heights = [Constraint::Length(height), Constraint::Fill(1), Constraint::Length(1)];
        let [top, middle, bottom] = Layout::vertical(heights).areas(frame.area());
        frame.render_widget(heading, top);
        self.draw_table(frame, middle);
        let total = self.now.open_connections.len();
        let (first, last) = (total.min(self.first_row + 1), total.min(self.first_row + self.rows));
        let footer =
            format!("{first}-{last} of {total}, by {}   s sort   ↑↓ PgUp PgDn   q quit", ORDERS[self.order]);
        frame.render_widget(Line::from(footer).reversed(), bottom);
    }

    fn draw_table(&mut self, frame: &mut Frame<'_>, area: Rect) {
        self.rows = area.height.saturating_sub(1).into();
        self.first_row = self.first_row.min(self.now.open_connections.len().saturating_sub(self.rows));
        let needed = |columns: &[(&str, u16)]| columns.iter().map(|(_, width)| width + 1).sum::<u16>() - 1;
        let is_wide = area.width >= needed(&WIDE);
        let mut columns = if is_wide { WIDE.to_vec() } else { NARROW.to_vec() };
        // What is left over goes to the addresses, up to the length of the longest of IPv6.
        let spare = area.width.saturating_sub(needed(&columns));
        let addresses = if is_wide { 2..4 } else { 3..4 };
        let share = (if is_wide { spare / 2 } else { spare }).min(26);
        for (_, width) in &mut columns[addresses] {
            *width += share;
        }
        let row = |found: &ConnectionRow| {
            let [pid, name, local, remote, state, path, rtt] = found.cells();
            let gained = self.gained(found);
            let [messages, bits] = [(gained.messages(), 1.0), (gained.bytes(), 8.0)]
                .map(|(count, scale)| self.per_second(count as f64 * scale));
            let rest = is_wide.then_some(state).into_iter().chain([path, messages, bits, rtt]);
            let local = if is_wide { tail(local, columns[2].1) } else { found.local.port().to_string() };
            let cells = [pid, name, local, tail(remote, columns[3].1)].into_iter().chain(rest);
            Row::new(cells.chain(found.counts().map(|count| short(count.into()))).take(columns.len()))
        };
        let rows = self.now.open_connections.iter().skip(self.first_row).take(self.rows).map(row);
        let table = Table::new(rows, columns.iter().map(|&(_, width)| width));
        frame.render_widget(table.header(Row::new(columns.iter().map(|&(head, _)| head)).reversed()), area);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use ratatui::Terminal;
    use ratatui::backend::TestBackend;

    use super::*;

    fn screen(view: &mut TopView, width: u16, height: u16) -> Vec<String> {
        let mut terminal = Terminal::new(TestBackend::new(width, height)).unwrap();
        terminal.draw(|frame| view.draw(frame)).unwrap();
        let cells = terminal.backend().buffer().content().chunks(width.into());
        cells.map(|row| String::from_iter(row.iter().map(|cell| cell.symbol())).trim_end().into()).collect()
    }

    fn showing(snapshot: Snapshot) -> TopView {
        let mut view = TopView::default();
        view.update(Ok((snapshot, Instant::now())));
        view
    }

    #[test]
    fn the_widest_figures_fit_in_eighty_columns_and_the_list_scrolls_and_sorts() {
        let mut view = showing(Snapshot::sample("redis", 10_000));
        let row = "4194303 redis       65535 192.168.100.201:10000 loopback -     -     12.3ms 0";
        assert_eq!(screen(&mut view, 80, 24)[7], row);
        view.press(KeyCode::End);
        let end = screen(&mut view, 80, 24);
        assert!(end[22].contains(":19999") && end[23].starts_with("9985-10000 of 10000"), "{end:#?}");
        view.press(KeyCode::Char('s'));
        assert!(screen(&mut view, 80, 24)[7].ends_with(":10077 loopback -     -     12.3ms 1.2k"));
        assert!(screen(&mut view, 132, 24)[7].contains("192.168.100.200:65535"));
    }

    #[test]
    fn rates_are_between_two_snapshots_of_one_service() {
        let (mut view, mut later) = (showing(Snapshot::sample("redis", 1)), Snapshot::sample("redis", 1));
        later.totals["traffic"]["bytes_sent"] = 501_000.into();
        later.open_connections[0].moved = Moved { messages_sent: 600, bytes_sent: 1000, ..Moved::default() };
        view.update(Ok((later, view.taken.unwrap() + Duration::from_secs(2))));
        assert!(screen(&mut view, 80, 24)[2].contains("out 2.0Mbit/s"));
        assert!(screen(&mut view, 80, 24)[7].contains("loopback 300   4.0k"));
    }

    #[test]
    fn a_name_is_only_text_on_a_screen_of_any_size() {
        let mut view = showing(Snapshot::sample("\x1b[2J", 3));
        assert!(screen(&mut view, 80, 24)[7].contains(r"\u{1b}[2J"));
        for (width, height) in [(1, 1), (20, 3), (79, 7), (300, 100)] {
            assert!(!screen(&mut view, width, height).concat().contains('\x1b'));
        }
    }
}
