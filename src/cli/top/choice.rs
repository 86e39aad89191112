//! Which request a key would answer, and from when.
//!
//! An agent decides when its requests come and go, and the person decides some time before the key. So a
//! key counts only for a request that has been on the screen for a while, and nothing takes that one's place
//! unannounced.

use std::time::{Duration, Instant};

use crate::client::requests::Request;

/// Longer than it takes to notice a change, and than the pause before a held key repeats.
const READING: Duration = Duration::from_secs(1);
/// How long a request that went away keeps the next one off the screen, unless the person moves on.
const NOTICING: Duration = Duration::from_secs(10);

#[derive(Default)]
pub enum Choice {
    #[default]
    None,
    /// With the time since which it has been on the screen, and the keyboard at rest.
    Reading(Request, Option<Instant>),
    Ready(Request),
    /// Our answer is on its way.
    Answering(Request),
    /// It has been answered elsewhere, or has changed, or its sandbox has ended.
    Gone(Request, Instant),
}

impl Choice {
    pub fn of(request: &Request) -> Self {
        Self::Reading(request.clone(), None)
    }

    pub fn request(&self) -> Option<&Request> {
        match self {
            Self::None => None,
            Self::Reading(it, _) | Self::Ready(it) | Self::Answering(it) | Self::Gone(it, _) => Some(it),
        }
    }

    /// Its place among those that wait.
    pub fn position(&self, waiting: &[Request]) -> Option<usize> {
        let shown = self.request().filter(|_| !matches!(self, Self::Gone(..)))?;
        waiting.iter().position(|it| {
            (&it.id, &it.run, &it.want, &it.caution) == (&shown.id, &shown.run, &shown.want, &shown.caution)
        })
    }

    pub fn follow(&mut self, waiting: &[Request], now: Instant) {
        let current = self.position(waiting).map(|index| waiting[index].clone());
        *self = match (std::mem::take(self), current) {
            (Self::Reading(_, since), Some(current)) => Self::Reading(current, since),
            (Self::Ready(_), Some(current)) => Self::Ready(current),
            (Self::Reading(shown, _) | Self::Ready(shown), None) => Self::Gone(shown, now),
            (Self::Gone(shown, since), _) if now < since + NOTICING => Self::Gone(shown, since),
            (Self::Gone(..) | Self::None, _) => waiting.first().map_or(Self::None, Self::of),
            (answering @ Self::Answering(_), _) => answering,
        };
    }

    /// For when the screen has just been written. Returns when to call [`Self::rest`].
    pub fn drawn(&mut self, now: Instant) -> Option<Instant> {
        let Self::Reading(_, since) = self else { return None };
        Some(*since.get_or_insert(now) + READING)
    }

    /// For when no key waits to be read, so that none which was typed earlier can count.
    pub fn rest(&mut self, now: Instant) {
        if let Self::Reading(request, Some(since)) = self
            && now >= *since + READING
        {
            *self = Self::Ready(request.clone());
        }
    }

    /// The time starts again. So a key that is held down, or text meant for another window, answers nothing.
    pub fn disturb(&mut self) {
        if let Self::Reading(request, _) | Self::Ready(request) = self {
            *self = Self::of(request);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::client::requests::Want;
    use crate::paths::RealPath;
    use crate::policy::Access;

    fn request(id: &str, access: Access) -> Request {
        Request { id: id.into(), ..Request::new("run".into(), Want::Path(RealPath::new("/srv/a"), access)) }
    }

    /// The id of the request that a key would answer, after `waiting` has been on the screen for a while.
    fn settled(choice: &mut Choice, waiting: &[Request], now: Instant) -> Option<String> {
        choice.follow(waiting, now);
        choice.drawn(now);
        choice.rest(now + READING);
        if let Choice::Ready(request) = choice { Some(request.id.clone()) } else { None }
    }

    #[test]
    fn the_time_starts_on_the_screen_and_again_at_each_early_key() {
        let (mut choice, now) = (Choice::of(&request("a", Access::Read)), Instant::now());
        choice.rest(now + READING);
        assert_eq!(choice.drawn(now + READING), Some(now + 2 * READING));
        choice.disturb();
        choice.drawn(now + READING * 3 / 2);
        choice.rest(now + 2 * READING);
        assert!(matches!(choice, Choice::Reading(..)));
        choice.rest(now + 3 * READING);
        assert!(matches!(choice, Choice::Ready(_)));
    }

    #[test]
    fn no_request_takes_the_place_of_the_one_that_is_shown() {
        let (first, now) = (request("a", Access::Read), Instant::now());
        for other in [request("b", Access::Read), request("a", Access::Write)] {
            let (mut choice, both) = (Choice::None, [other.clone(), first.clone()]);
            assert_eq!(settled(&mut choice, &both[1..], now).as_deref(), Some("a"));
            assert_eq!(settled(&mut choice, &both, now).as_deref(), Some("a"));
            assert_eq!(choice.position(&both), Some(1));
            assert_eq!(settled(&mut choice, &both[..1], now), None);
            assert_eq!(settled(&mut choice, &both[..1], now + NOTICING / 2), None);
            assert_eq!(settled(&mut choice, &both[..1], now + NOTICING), Some(other.id));
        }
    }
}
