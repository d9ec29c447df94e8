// Formats the page's numbers.

export const formatNumber = value => value.toLocaleString("en", { maximumSignificantDigits: 3, minimumSignificantDigits: 3 });

// Only exactly 0 and exactly 1 are shown as 0% and 100%.
export function formatPercent(fraction) {
  if (fraction === 0 || fraction === 1) return `${100 * fraction}%`;
  if (fraction < 0.0001) return "<0.01%";
  if (fraction > 0.999) return ">99.9%";
  return `${(100 * fraction).toFixed(fraction < 0.01 ? 2 : 1)}%`;
}

// Takes a logarithm, since the probability of a paragraph underflows a float.
export function formatLogProbability(logprob) {
  if (logprob === -Infinity) return "0";
  if (logprob > Math.log(0.001)) return formatNumber(Math.exp(logprob));
  const power = Math.floor(logprob / Math.LN10);
  const [digits, carry] = (10 ** (logprob / Math.LN10 - power)).toExponential(1).split("e");
  return `${digits} × 10${String(power + Number(carry)).replace(/./g, c => "⁰¹²³⁴⁵⁶⁷⁸⁹"[c] ?? "⁻")}`;
}

export const formatLoss = loss => (Number.isFinite(loss) ? loss.toFixed(2) : "∞");
