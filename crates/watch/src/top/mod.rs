//! `tasio top`.

mod view;

use std::io::{self, IsTerminal};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};

use ratatui::DefaultTerminal;
use ratatui::crossterm::event::{self, Event, KeyCode, KeyEvent, KeyModifiers};
use tasio_service::Error;

use self::view::TopView;
use crate::Observer;
use crate::snapshot::Snapshot;

const REFRESH: Duration = Duration::from_secs(1);

/// How long the loop waits for a key before it checks for a new snapshot.
const KEY_WAIT: Duration = Duration::from_millis(100);

type Refresh = Result<(Snapshot, Instant), Error>;

fn fetch() -> Refresh {
    let time = Instant::now();
    Ok((Observer::find()?.snapshot()?, time))
}

/// Shows the service until the user quits, or `must_stop` is set.
pub fn show(must_stop: &AtomicBool) -> Result<(), Error> {
    if !io::stdout().is_terminal() {
        return Err(Error::new("show a live view", "the output is not a terminal", "use `tasio stat`"));
    }
    let failure = |error: io::Error| Error::new("show a live view", error, "use `tasio stat`");
    let mut view = TopView::default();
    let (sender, refresh) = mpsc::sync_channel(1);
    view.update(Ok(fetch()?));
    // A service that is slow to answer must not hold up the keys.
    let follow = move || {
        loop {
            std::thread::sleep(REFRESH);
            let Ok(()) = sender.send(fetch()) else { return };
        }
    };
    std::thread::Builder::new().spawn(follow).map_err(failure)?;
    let outcome = ratatui::try_init().and_then(|mut terminal| run(&mut terminal, view, &refresh, must_stop));
    let _ = ratatui::try_restore();
    outcome.map_err(failure)
}

fn run(
    terminal: &mut DefaultTerminal,
    mut view: TopView,
    refresh: &Receiver<Refresh>,
    must_stop: &AtomicBool,
) -> io::Result<()> {
    let mut has_changed = true;
    while !must_stop.load(Relaxed) {
        if std::mem::take(&mut has_changed) {
            terminal.draw(|frame| view.draw(frame))?;
        }
        if event::poll(KEY_WAIT)? {
            has_changed = true;
            match event::read()? {
                Event::Key(key) if is_quit(key) => break,
                Event::Key(key) => view.press(key.code),
                _ => {}
            }
        }
        if let Ok(refresh) = refresh.try_recv() {
            view.update(refresh);
            has_changed = true;
        }
    }
    Ok(())
}

fn is_quit(key: KeyEvent) -> bool {
    matches!(key.code, KeyCode::Char('q') | KeyCode::Esc)
        || key.code == KeyCode::Char('c') && key.modifiers.contains(KeyModifiers::CONTROL)
}
