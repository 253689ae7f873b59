"""The whole-sequence linker: joins the online tracker's tracklets, using both past and future frames."""
