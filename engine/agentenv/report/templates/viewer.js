// The steps are already in the page, as escaped text. This script only selects the visible one.
"use strict";
(() => {
  const episodes = [...document.querySelectorAll(".episode")];
  if (!episodes.length) return;
  const [controls, episodeSelect, previousButton, nextButton, position] = [
    "controls", "episode", "previous", "next", "position",
  ].map((id) => document.getElementById(id));
  let stepIndex = 0;

  function showStep(requestedIndex) {
    episodes.forEach((episode, index) => (episode.hidden = index !== episodeSelect.selectedIndex));
    const steps = [...episodes[episodeSelect.selectedIndex].querySelectorAll(".step")];
    stepIndex = Math.max(0, Math.min(requestedIndex, steps.length - 1));
    steps.forEach((step, index) => (step.hidden = index !== stepIndex));
    previousButton.disabled = stepIndex === 0;
    nextButton.disabled = stepIndex === steps.length - 1;
    position.value = `Step ${steps[stepIndex].dataset.number} of ${steps.at(-1).dataset.number}`;
  }

  for (const episode of episodes) {
    episodeSelect.add(new Option(episode.querySelector("h3").textContent));
  }
  episodeSelect.addEventListener("change", () => showStep(0));
  previousButton.addEventListener("click", () => showStep(stepIndex - 1));
  nextButton.addEventListener("click", () => showStep(stepIndex + 1));
  document.addEventListener("keydown", (event) => {
    const delta = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!delta || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
    if (event.target.closest(".scroll")) return;
    event.preventDefault(); // otherwise the select element, when focused, would change episodes
    showStep(stepIndex + delta);
  });
  controls.hidden = false;
  showStep(0);
})();
