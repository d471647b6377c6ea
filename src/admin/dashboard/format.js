// Numbers and paths for people.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const count = (number) => compact.format(number < 10 ? Math.round(number * 10) / 10 : Math.round(number));
const counted = (number, one, many) => `${count(number)} ${number === 1 ? one : many}`;
// Rounded down, so that 100% means all.
const percent = (share) => (Number.isFinite(share) ? `${Math.floor(share * 1000 + 1e-6) / 10}%` : "–");

function latency(seconds) {
  if (!Number.isFinite(seconds)) return "–";
  return seconds < 0.999 ? `${count(seconds * 1000)} ms` : `${+seconds.toFixed(1)} s`;
}

function inLargestUnit(amount, units) {
  const [name, size] = Object.entries(units).findLast(([, size]) => amount >= size || size === 1);
  return `${+(amount / size).toFixed(size > 1 && amount < size * 10 ? 1 : 0)} ${name}`;
}
const bytes = (amount) => inLargestUnit(amount, { B: 1, KiB: 2 ** 10, MiB: 2 ** 20, GiB: 2 ** 30 });
const duration = (seconds) => inLargestUnit(seconds, { s: 1, min: 60, h: 3600, d: 86400 });

/** Decodes the letters of other scripts. What is invisible, or has a meaning in a path, stays encoded. */
function readable(path) {
  const character = /%[cd][\da-f]%[89ab][\da-f]|%e[\da-f](%[89ab][\da-f]){2}|%f[0-4](%[89ab][\da-f]){3}/gi;
  return path.replace(character, (encoded) => {
    const decoded = new URLSearchParams(`text=${encoded}`).get("text");
    return /[\p{C}\p{Z}\uFFFD]/u.test(decoded) ? encoded : decoded;
  });
}

