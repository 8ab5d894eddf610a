// Runs before a page's own scripts. Its time then passes only in rlvlmAdvance(milliseconds).
// Playwright's clock would do, but it can't be set back, so a page could serve only one episode.
(() => {
  const start = Date.UTC(2017, 0, 1, 12);
  const timers = new Map();
  let now = 0;
  let lastId = 0;

  function add(callback, delay, args, repeats) {
    const period = Math.max(Number(delay) || 0, 1);
    timers.set(++lastId, { callback, args, period, repeats, due: now + period });
    return lastId;
  }

  window.setTimeout = (callback, delay, ...args) => add(callback, delay, args, false);
  window.setInterval = (callback, delay, ...args) => add(callback, delay, args, true);
  window.requestAnimationFrame = (callback) => add(callback, 16, [now + 16], false);
  window.clearTimeout = window.clearInterval = window.cancelAnimationFrame = (id) => {
    timers.delete(id);
  };
  performance.now = () => now;
  Date.now = () => start + now;
  window.Date = new Proxy(Date, {
    construct: (RealDate, args) => new RealDate(...(args.length ? args : [start + now])),
  });

  window.rlvlmAdvance = (milliseconds) => {
    const end = now + milliseconds;
    while (true) {
      const [id, timer] = [...timers].sort((a, b) => a[1].due - b[1].due)[0] ?? [];
      if (!timer || timer.due > end) break;
      now = timer.due;
      timer.due += timer.period;
      if (!timer.repeats) timers.delete(id);
      try {
        timer.callback(...timer.args);
      } catch (error) {
        reportError(error); // As in a real timer, it stops no other.
      }
    }
    now = end;
  };
})();
