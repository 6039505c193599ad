// Waiting, and times for a person to read.

export const sleep = (seconds) => new Promise((resolve) => setTimeout(resolve, seconds * 1000));

export function duration(seconds) {
  const whole = Math.max(0, Math.round(seconds));
  if (seconds > 0 && seconds < 1) return `${Math.ceil(seconds * 1000)} ms`;
  if (whole < 60) return `${Number(Math.max(0, seconds).toFixed(1))} s`;
  if (whole < 3600) return `${Math.floor(whole / 60)} min ${whole % 60} s`;
  return `${Math.floor(whole / 3600)} h ${Math.floor((whole % 3600) / 60)} min`;
}

/** The time if it is today, and otherwise the day. A moment that is to come has both. */
export function when(moment) {
  const date = new Date(moment);
  const isToday = date.toDateString() === new Date().toDateString();
  const [day, time] = [
    { month: "short", day: "numeric" },
    { hour: "numeric", minute: "2-digit" },
  ];
  return date.toLocaleString([], isToday ? time : date > Date.now() ? { ...day, ...time } : day);
}
