// Turns a running count into a rate that is true at any pace, from thousands a second to one a minute.

/** With this many events between two polls, the rate is theirs alone. */
const PLENTY = 10;
/** With fewer, it is measured from one event to a later one, over about this long. */
const WINDOW_S = 10;
const LONGEST_PAUSE_S = 90;
/** The events have stopped once there have been none for this many of their usual pauses. */
const PAUSES = 2.5;

export class Pace {
  /** The count at each poll that saw it rise, with the time of the last event up to that poll. */
  #marks;
  #polledAt;
  #rate = 0;
  #usualPause = 0;

  constructor(count, now, lastEventAt = -Infinity) {
    this.#marks = [{ count, at: lastEventAt }];
    this.#polledAt = now;
  }

  /** Returns events per second. */
  record(count, now, lastEventAt = now) {
    const [previous, mark] = [this.#marks.at(-1), { count, at: lastEventAt }];
    const added = count - previous.count;
    if (added >= PLENTY) {
      this.#marks = [mark];
      this.#rate = added / (now - this.#polledAt);
      this.#usualPause = 0;
    } else if (added) {
      this.#marks = [...this.#marks.filter((each) => each === previous || each.at >= mark.at - WINDOW_S), mark];
      const [first] = this.#marks;
      const seconds = Math.min(Math.max(mark.at - first.at, 1), LONGEST_PAUSE_S);
      this.#rate = (count - first.count) / seconds;
      this.#usualPause = seconds / (this.#marks.length - 1);
    } else if (now - previous.at > Math.min(PAUSES * this.#usualPause, LONGEST_PAUSE_S)) {
      this.#rate = 0;
    }
    this.#polledAt = now;
    return this.#rate;
  }
}
