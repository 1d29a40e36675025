"""The articles that the methods text cites, as citations, as a reference list and as BibTeX."""

import unicodedata
from dataclasses import dataclass


@dataclass(frozen=True, order=True)
class Reference:
    """A journal article."""

    authors: str  # in BibTeX's form: "Surname, Initials and Surname, Initials", ending in "others" if abridged
    year: int
    title: str
    journal: str
    volume: int
    pages: str

    @property
    def surnames(self) -> list[str]:
        """The surname of each author."""
        return [author.partition(",")[0] for author in self.authors.split(" and ")]

    def __str__(self) -> str:
        """Return the citation in author-year style."""
        surnames = self.surnames
        authors = " and ".join(surnames) if len(surnames) <= 2 else f"{surnames[0]} et al."
        return f"{authors}, {self.year}"

    def format_entry(self) -> str:
        """Return the entry in a reference list."""
        authors = self.authors.replace(" and others", ", et al.").replace(" and ", ", ")
        return f"{authors} ({self.year}). {self.title}. {self.journal}, {self.volume}, {self.pages}."

    def format_bibtex(self) -> str:
        """Return the BibTeX entry. The title has a second pair of braces, which preserves its acronyms."""
        key = unicodedata.normalize("NFKD", self.surnames[0].lower()).encode("ascii", "ignore").decode()
        fields = {
            "author": self.authors,
            "title": f"{{{self.title}}}",
            "journal": self.journal,
            "year": self.year,
            "volume": self.volume,
            "pages": self.pages.replace("–", "--"),
        }
        lines = "".join(f"  {name} = {{{value}}},\n" for name, value in fields.items())
        return f"@article{{{key}{self.year},\n{lines}}}"


AFYOUNI_2018 = Reference(
    "Afyouni, S. and Nichols, T. E.", 2018, "Insight and inference for DVARS", "NeuroImage", 172, "291–312"
)
BARTLETT_1946 = Reference(
    "Bartlett, M. S.",
    1946,
    "On the theoretical specification and sampling properties of autocorrelated time-series",
    "Supplement to the Journal of the Royal Statistical Society",
    8,
    "27–41",
)
BIRN_2008 = Reference(
    "Birn, R. M. and Smith, M. A. and Jones, T. B. and Bandettini, P. A.",
    2008,
    "The respiration response function: the temporal dynamics of fMRI signal fluctuations related to changes in "
    "respiration",
    "NeuroImage",
    40,
    "644–654",
)
CHANG_2009 = Reference(
    "Chang, C. and Cunningham, J. P. and Glover, G. H.",
    2009,
    "Influence of heart rate on the BOLD signal: the cardiac response function",
    "NeuroImage",
    44,
    "857–869",
)
FAIR_2020 = Reference(
    "Fair, D. A. and Miranda-Dominguez, O. and Snyder, A. Z. and others",
    2020,
    "Correction of respiratory artifacts in MRI head motion estimates",
    "NeuroImage",
    208,
    "116400",
)
FRIMAN_2002 = Reference(
    "Friman, O. and Borga, M. and Lundberg, P. and Knutsson, H.",
    2002,
    "Exploratory fMRI analysis by autocorrelation maximization",
    "NeuroImage",
    16,
    "454–464",
)
GLOVER_2000 = Reference(
    "Glover, G. H. and Li, T.-Q. and Ress, D.",
    2000,
    "Image-based method for retrospective correction of physiological motion effects in fMRI: RETROICOR",
    "Magnetic Resonance in Medicine",
    44,
    "162–167",
)
HYVARINEN_1999 = Reference(
    "Hyvärinen, A.",
    1999,
    "Fast and robust fixed-point algorithms for independent component analysis",
    "IEEE Transactions on Neural Networks",
    10,
    "626–634",
)
KUNDU_2012 = Reference(
    "Kundu, P. and Inati, S. J. and Evans, J. W. and Luh, W.-M. and Bandettini, P. A.",
    2012,
    "Differentiating BOLD and non-BOLD signals in fMRI time series using multi-echo EPI",
    "NeuroImage",
    60,
    "1759–1770",
)
POWER_2012 = Reference(
    "Power, J. D. and Barnes, K. A. and Snyder, A. Z. and Schlaggar, B. L. and Petersen, S. E.",
    2012,
    "Spurious but systematic correlations in functional connectivity MRI networks arise from subject motion",
    "NeuroImage",
    59,
    "2142–2154",
)
